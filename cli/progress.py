"""Progress on stderr, so that stdout holds only the result."""

from __future__ import annotations

import shutil
import sys
import time

LOG_INTERVAL_SECONDS = 2


class ProgressLine:
    """One line that rewrites itself on a terminal. In a log, a new line now and then."""

    def __init__(self) -> None:
        self._live = sys.stderr.isatty()
        self._width = 0
        self._begun = self._next_line = time.monotonic()

    def __enter__(self) -> ProgressLine:
        return self

    def __exit__(self, *_: object) -> None:
        if self._live:
            print("\r" + " " * self._width, end="\r", file=sys.stderr, flush=True)

    def __call__(self, share: float, doing: str) -> None:
        text = "".join(filter(str.isprintable, f"{share:4.0%} {time.monotonic() - self._begun:4.0f} s  {doing}"))
        if self._live:
            text = text[: shutil.get_terminal_size().columns - 1]
            print("\r" + text.ljust(self._width), end="", file=sys.stderr, flush=True)
            self._width = len(text)
        elif time.monotonic() >= self._next_line:
            print(text, file=sys.stderr, flush=True)
            self._next_line = time.monotonic() + LOG_INTERVAL_SECONDS
