"""What has to be put back before the guard repeats a forward pass.

A UNet empties ControlNet's lists, EasyCache updates its fields, and autoregressive models and other packs keep
counters in transformer_options. Qwen-Image 2.1 keeps its prompt's keys on the model. Objects of other classes,
and the contents of large tensors, are left as they are.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor

CACHE_KEY = "easycache"


def repeatable(forward: Callable[[], Any], *states: Any, network: Any = None) -> Callable[[], Any]:
    """`forward`, made to start each time from `states` as they are now: dicts and lists, nested to any depth."""
    saved: dict[int, tuple[Any, Any]] = {}
    for state in states:
        _save(state, saved)
    started = False

    def from_the_start() -> Any:
        nonlocal started
        if started:
            for state, snapshot in saved.values():
                _restore(state, snapshot)
            if caches_prefix(network):
                network.reset_prefix_cache(network.prefix_cache_enabled)
        started = True
        return forward()

    return from_the_start


def caches_prefix(network: Any) -> bool:
    """Such a model joins the cached keys to those of the image, so it has more keys than queries in self attention."""
    return hasattr(network, "reset_prefix_cache")


def cache_state(transformer_options: dict[str, Any]) -> dict[str, Any] | None:
    """What EasyCache remembers between steps."""
    return getattr(transformer_options.get(CACHE_KEY), "__dict__", None)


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
