"""Reads a short pass's flag one pass late, so that the GPU never idles. A fault then costs all the passes so far."""

from __future__ import annotations

import threading
from collections.abc import Callable
from time import monotonic
from typing import NamedTuple, TypeVar

from ..notices import logger
from .checked_launch import is_interrupt
from .flag import Reading
from .watch import Spot, Watch

Result = TypeVar("Result")

# A wait idles the GPU for milliseconds at most. Beside two passes longer than this, that is less than a restart risks.
TWO_SHORT_PASSES_SECONDS = 1.0


class Unread(NamedTuple):
    number: int  # of the pass
    spot: Spot | None
    readings: list[Reading]


class _Spoiled(BaseException):
    """Unwinds the sampler, past any `except Exception` in it."""


class LateReader:
    """Of one attempt at a run. With `doubted`, it is the second, which waits at every pass."""

    def __init__(self, doubted: Unread | None = None) -> None:
        self.unread: Unread | None = None
        self.rewinds: set[Callable[[], None]] = set()  # Each forgets what this attempt has counted.
        self._doubted = doubted
        self._starts: list[float] = []

    def begin_pass(self) -> Spot | None:
        """The pass that went wrong gets the spot that it had then, which may be all that shows the fault."""
        self._starts.append(monotonic())
        return self._doubted.spot if self._doubted and self._doubted.number == len(self._starts) else None

    def puts_off(self, watch: Watch) -> bool:
        """Whether the pass that has just ended goes on unread."""
        self.catch_up()  # First, since whatever this pass saw may follow from the last.
        is_short = monotonic() - self._starts[-2:][0] < TWO_SHORT_PASSES_SECONDS
        if self._doubted or not is_short or watch.careful or watch.suspect or not watch.calls:
            return False
        if all(reading.has_arrived for reading in watch.readings()):
            return False
        self.unread = Unread(len(self._starts), watch.spot, watch.readings())
        return True

    def catch_up(self) -> None:
        if self.unread and any(reading.is_up() for reading in self.unread.readings):
            raise _Spoiled
        self.unread = None


class _Current(threading.local):
    reader: LateReader | None = None


current = _Current()


def reading_late(run: Callable[[], Result]) -> Result:
    """`run` makes guarded passes in this thread, and makes the same ones if it is called again."""
    first = LateReader()
    try:
        return _attempt(run, first)
    except _Spoiled:
        logger.info("Attention Pack: attention went wrong in an earlier step, so sampling starts again.")
        for rewind in first.rewinds:
            rewind()
    return _attempt(run, LateReader(first.unread))


def _attempt(run: Callable[[], Result], reader: LateReader) -> Result:
    outer, current.reader = current.reader, reader
    try:
        result = run()
    except Exception as error:
        if not is_interrupt(error):
            reader.catch_up()  # The sampler may have choked on the NaN.
        raise
    finally:
        current.reader = outer
    reader.catch_up()
    return result
