"""Leaves word when the process is told to end, since ComfyUI samples in a daemon thread that never gets to tidy up."""

from __future__ import annotations

import atexit
import contextlib
import ctypes
import faulthandler
import functools
import signal
import sys
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

CTRL_C_EVENT = 0

_files: list[BinaryIO] = []
_mutex = threading.Lock()
_ending = threading.Event()


@contextlib.contextmanager
def noted_in(path: Path) -> Iterator[None]:
    """The file stays empty unless Python exits, SIGTERM or SIGHUP arrives, or Windows closes the console."""
    with path.open("wb", buffering=0) as file:
        with _mutex:
            _files.append(file)
            _listen()
        try:
            if _ending.is_set():
                _note_the_end()
            yield
        finally:
            with _mutex:
                _files.remove(file)
                _listen()


def _listen() -> None:
    if sys.platform == "win32":
        ctypes.windll.kernel32.SetConsoleCtrlHandler(_console_handler(), False)
        if _files:
            ctypes.windll.kernel32.SetConsoleCtrlHandler(_console_handler(), True)
    else:
        # Unlike signal.signal this works from any thread, needs no Python to run, and lets the signal take its course.
        for number in (signal.SIGTERM, signal.SIGHUP):
            if _files:
                faulthandler.register(number, _files[-1], all_threads=False, chain=True)
            else:
                faulthandler.unregister(number)


@functools.cache
def _console_handler() -> Any:
    def on_event(event: int) -> bool:
        if event != CTRL_C_EVENT:  # Python handles that one, and may go on.
            _note_the_end()
        return False  # The next handler ends the process.

    return ctypes.WINFUNCTYPE(ctypes.c_int, ctypes.c_uint)(on_event)  # type: ignore[attr-defined]


@atexit.register
def _note_the_end() -> None:
    _ending.set()
    for file in list(_files):
        with contextlib.suppress(OSError, ValueError):
            file.write(b"ended\n")
