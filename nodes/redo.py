"""What has to be put back before the guard repeats a forward pass."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any

from torch import Tensor

CACHE_KEY = "easycache"


def repeatable(forward: Callable[[], Any], *states: dict[str, Any] | None) -> Callable[[], Any]:
    """`forward`, made to start each time from `states` as they are now."""
    saved = [(state, _copied(state)) for state in states if state]
    started = False

    def from_the_start() -> Any:
        nonlocal started
        if started:
            for state, snapshot in saved:
                state.update(_copied(snapshot))
        started = True
        return forward()

    return from_the_start


def cache_state(transformer_options: dict[str, Any]) -> dict[str, Any] | None:
    """What EasyCache remembers between steps."""
    return getattr(transformer_options.get(CACHE_KEY), "__dict__", None)


def _copied(state: dict[str, Any]) -> dict[str, Any]:
    # A UNet empties ControlNet's lists, and EasyCache adds to a scalar in place. Large tensors are only ever replaced.
    return {name: _copy_of(value) for name, value in state.items()}


def _copy_of(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value if value.ndim else value.clone()
    return copy.copy(value) if isinstance(value, (list, dict)) else value
