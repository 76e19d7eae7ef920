"""Progress on stderr, so that stdout holds only the result."""

from __future__ import annotations

import sys

from tqdm import tqdm

LOG_INTERVAL_SECONDS = 10


def redraw_seconds() -> float:
    """A log keeps every drawing of a bar."""
    return 0.1 if sys.stderr.isatty() else LOG_INTERVAL_SECONDS


class ProgressLine(tqdm):
    """A bar that is called with the share that is done, and what is going on."""

    def __init__(self) -> None:
        layout = "{percentage:3.0f}%|{bar:20}| {elapsed} {desc}"
        super().__init__(
            total=1, bar_format=layout, leave=False, dynamic_ncols=True, miniters=0, mininterval=redraw_seconds()
        )

    def __call__(self, share: float, doing: str) -> None:
        self.set_description_str("".join(filter(str.isprintable, doing)), refresh=sys.stderr.isatty())
        self.update(min(share, 1) - self.n)
