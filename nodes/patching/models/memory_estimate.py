"""Tells ComfyUI's memory estimate that attention holds no scores, whatever ComfyUI's own attention would do.

The estimate has one formula for fused attention and one, about seven times larger, for the rest. It decides how much
of the model is offloaded, and whether both conditionings go in one batch.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator

import comfy.model_management

from ..forward_pass.swaps import SharedSwaps, Swap

QUESTION = "pytorch_attention_flash_attention"  # Only the estimate asks it.


class _State(threading.local):
    fused = False


_state = _State()


def _swaps() -> Iterator[Swap]:
    ask = getattr(comfy.model_management, QUESTION)
    yield comfy.model_management, QUESTION, lambda: _state.fused or ask()


_SWAPS = SharedSwaps(_swaps)


@contextlib.contextmanager
def assuming(fused: bool) -> Iterator[None]:
    outer, _state.fused = _state.fused, fused
    try:
        with _SWAPS:
            yield
    finally:
        _state.fused = outer
