"""What has to be put back before the guard repeats a forward pass.

A UNet empties ControlNet's lists, EasyCache updates its fields, and autoregressive models and other packs keep
counters in transformer_options. Qwen-Image 2.1 keeps its prompt's keys on the model. Objects of other classes,
and the contents of large tensors, are left as they are.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ....attention_backends.guard import rewind

CACHE_KEY = "easycache"


def repeatable(forward: Callable[[], Any], *states: Any, network: Any = None) -> Callable[[], Any]:
    """`forward`, made to start each time from `states` as they are now: dicts and lists, nested to any depth."""

    def reset() -> None:
        if caches_prefix(network):
            network.reset_prefix_cache(network.prefix_cache_enabled)

    return rewind.repeatable(forward, *states, reset=reset)


def caches_prefix(network: Any) -> bool:
    """Such a model joins the cached keys to those of the image, so it has more keys than queries in self attention."""
    return hasattr(network, "reset_prefix_cache")


def cache_state(transformer_options: dict[str, Any]) -> dict[str, Any] | None:
    """What EasyCache remembers between steps."""
    return getattr(transformer_options.get(CACHE_KEY), "__dict__", None)
