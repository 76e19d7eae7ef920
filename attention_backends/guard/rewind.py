"""Puts back what a forward pass changes in dicts and lists, so that the guard can repeat it."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

_DATA = (type(None), str, int, float, Tensor, torch.dtype, torch.device)


def repeatable(forward: Callable[[], Any], *states: Any, reset: Callable[[], None] | None = None) -> Callable[[], Any]:
    """`forward`, made to start each time from `states` as they are now: dicts and lists, nested to any depth.

    Objects of other classes, and the contents of large tensors, are left to `reset`.
    """
    saved: dict[int, tuple[Any, Any]] = {}
    for state in states:
        _save(state, saved)
    started = False

    def from_the_start() -> Any:
        nonlocal started
        if started:
            for state, snapshot in saved.values():
                _restore(state, snapshot)
            if reset:
                reset()
        started = True
        return forward()

    return from_the_start


def objects_in(state: Any) -> Iterator[Any]:
    """The objects and functions among its data. They could remember a pass where `repeatable` cannot look."""
    if isinstance(state, (Mapping, list, tuple)):
        for value in state.values() if isinstance(state, Mapping) else state:
            yield from objects_in(value)
    elif not isinstance(state, _DATA):
        yield state


def _save(state: Any, saved: dict[int, tuple[Any, Any]]) -> None:
    if isinstance(state, Tensor) and not state.ndim:  # EasyCache adds to one in place.
        saved[id(state)] = state, state.clone()
    elif isinstance(state, (dict, list)) and id(state) not in saved:
        saved[id(state)] = state, state.copy()
        for value in list(state.values() if isinstance(state, dict) else state):
            _save(value, saved)


def _restore(state: Any, snapshot: Any) -> None:
    if isinstance(state, Tensor):
        state.detach().copy_(snapshot)
    elif isinstance(state, list):
        state[:] = snapshot
    else:
        for added in state.keys() - snapshot.keys():
            del state[added]
        state.update(snapshot)
