"""Replaces attributes of ComfyUI and PyTorch for a while, and puts them back."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any

Swap = tuple[Any, str, Any]  # the owner, the attribute's name, and what stands in for it


@contextlib.contextmanager
def swapped(swaps: Iterable[Swap]) -> Iterator[None]:
    with contextlib.ExitStack() as undo:
        for owner, name, stand_in in swaps:
            inherited = name not in getattr(owner, "__dict__", (name,))
            undo.callback(_put_back, owner, name, stand_in, getattr(owner, name), inherited)
            setattr(owner, name, stand_in)
        yield


def _put_back(owner: Any, name: str, stand_in: Any, original: Any, inherited: bool) -> None:
    if getattr(owner, name) is not stand_in:  # Another pack has built on ours, which from now on only passes calls on.
        return
    if inherited:
        delattr(owner, name)
    else:
        setattr(owner, name, original)


class SharedSwaps:
    """Swaps that stand for as long as any thread is inside `with`."""

    def __init__(self, swaps: Callable[[], Iterable[Swap]]) -> None:
        self._swaps = swaps
        self._undo = contextlib.ExitStack()
        self._holders = 0
        self._mutex = threading.RLock()  # The garbage collector may release a hold at any moment.

    def __enter__(self) -> None:
        with self._mutex:
            if not self._holders:
                self._undo.enter_context(swapped(self._swaps()))
            self._holders += 1

    def __exit__(self, *_: object) -> None:
        with self._mutex:
            self._holders -= 1
            if not self._holders:
                self._undo.close()
