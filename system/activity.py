"""Work that holds up a run, such as compiling a kernel: tells the user of it, and adds up its time."""

from __future__ import annotations

import contextlib
import logging
import threading
from collections.abc import Callable, Iterator
from time import perf_counter

PATIENCE_SECONDS = 0.5  # A kernel that Triton has cached is ready sooner, and nobody hears of it.

logger = logging.getLogger(__name__)
listeners: list[Callable[[str | None], None]] = []  # Each hears what is going on, and None when nothing is.


class _Spent(threading.local):
    seconds = 0.0


spent = _Spent()  # by this thread, ever
_told: list[str] = []
_mutex = threading.Lock()


@contextlib.contextmanager
def announced(what: str) -> Iterator[None]:
    """`what` is a whole sentence. One such block may hold others."""
    begun, spent_before, ended, is_told = perf_counter(), spent.seconds, False, False

    def tell() -> None:
        nonlocal is_told
        with _mutex:
            if not ended:
                is_told = True
                logger.info("Attention Pack: %s", what)
                _told.append(what)
                _tell_listeners()

    timer = threading.Timer(PATIENCE_SECONDS, tell)
    timer.daemon = True
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
        spent.seconds = spent_before + perf_counter() - begun
        with _mutex:
            ended = True
            if is_told:
                _told.remove(what)
                _tell_listeners()


def _tell_listeners() -> None:
    for listener in listeners:
        listener(_told[-1] if _told else None)
