"""Lets a command tidy up when its terminal closes, or it is told to end."""

from __future__ import annotations

import contextlib
import signal
import sys
from collections.abc import Iterator

ENDING = [getattr(signal, name) for name in ("SIGHUP", "SIGTERM") if hasattr(signal, name)]


@contextlib.contextmanager
def unwinding_on_signals() -> Iterator[None]:
    """By default these end Python on the spot, and no `finally` runs. One that is ignored, as under nohup, stays so."""
    fatal = [number for number in ENDING if signal.getsignal(number) == signal.SIG_DFL]
    for number in fatal:
        signal.signal(number, _unwind)
    try:
        yield
    finally:
        for number in fatal:
            signal.signal(number, signal.SIG_DFL)


def _unwind(number: int, _: object) -> None:
    signal.signal(number, signal.SIG_IGN)  # A closing terminal sends it twice, and the second would stop the tidying.
    sys.exit(128 + number)
