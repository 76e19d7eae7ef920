"""Lets the layers of one forward pass share the survey of a mask.

Nothing tells when an inference tensor is written to. So the first pass of a run surveys on every call and compares,
and only a mask that stayed as it was is surveyed once in the later ones.
"""

from __future__ import annotations

import contextlib
import threading
import weakref
from collections.abc import Callable, Hashable, Iterator
from typing import TYPE_CHECKING

import torch

if TYPE_CHECKING:
    from .survey import Survey


class SharedMasks:
    """Of one pass. `steady` is the run's: for each kind of mask that was compared, whether it never changed."""

    def __init__(self, steady: dict[Hashable, bool]) -> None:
        self._steady = steady
        self._trusted = {kind for kind, is_steady in list(steady.items()) if is_steady}
        # By storage, since each layer makes its own view. When that is freed, its address may hold another mask.
        self._found: weakref.WeakKeyDictionary[torch.UntypedStorage, dict[Hashable, Survey]]
        self._found = weakref.WeakKeyDictionary()

    def survey(self, mask: torch.Tensor, settings: Hashable, make: Callable[[], Survey]) -> Survey:
        """`settings` is all else that `make` depends on."""
        kind = (mask.shape, mask.stride(), mask.dtype, mask.device, settings)
        if self._steady.get(kind) is False or (mask.is_cuda and torch.cuda.is_current_stream_capturing()):
            return make()
        stream = torch.cuda.current_stream().cuda_stream if mask.is_cuda else None
        key = (kind, mask.storage_offset(), stream, None if mask.is_inference() else mask._version)
        known = self._found.setdefault(mask.untyped_storage(), {})
        if key not in known:
            known[key] = make()
        elif kind not in self._trusted:
            before, now = known[key], make()
            self._steady[kind] = torch.equal(before.schedules, now.schedules) and torch.equal(before.live, now.live)
            return now
        return known[key]


class _Current(threading.local):
    masks: SharedMasks | None = None


current = _Current()


@contextlib.contextmanager
def sharing(masks: SharedMasks | None) -> Iterator[None]:
    """With None, calls inside neither use a survey nor leave one behind."""
    outer, current.masks = current.masks, masks
    try:
        yield
    finally:
        current.masks = outer
