"""The function that ComfyUI calls in place of its attention."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.compiler import is_compiling

import comfy.ldm.modules.attention as comfy_attention

from ..forward_pass.calls import AttentionFunction
from ..forward_pass.evaluation import OTHER_NODE, Evaluation, current
from . import compiled
from .serving import serve, serve_containers

# A node that chains the override it found brings a call here twice. This keyword marks the first time, which only
# passes it on, so that the backend always runs last.
LAYERED = "_attention_pack_layered"
UNTAPPED = "attention_pack_untapped"  # a tap's attribute: the function that it stands in for
Override = Callable[..., Tensor]


def make_override(idle: Evaluation) -> Override:
    """`idle` serves the calls that reach the hook from outside a forward pass of the model."""
    compiled.register()

    def attention_pack_override(func: AttentionFunction, *args: Any, **options: Any) -> Tensor:
        if LAYERED in options:
            return func(*args, **options)
        if is_compiling():
            return serve(None, func, False, *args, **options)
        return serve(current.evaluation or idle, getattr(func, UNTAPPED, func), False, *args, **options)

    def container_function(*args: Any, **options: Any) -> Tensor:
        evaluation = None if is_compiling() else current.evaluation or idle
        own_way = getattr(evaluation.replacement, "container_function", None) if evaluation else None
        function = comfy_attention.optimized_attention  # ComfyUI does not say which one was called.
        function = getattr(function, "__wrapped__", function)
        return serve_containers(evaluation, function, (OTHER_NODE, own_way), *args, **options)

    attention_pack_override.container_function = container_function  # type: ignore[attr-defined]
    return attention_pack_override


def layer(other: Override, ours: Override) -> Override:
    """Another node's override goes on top and is handed ours as its `func`, so whatever it does still happens."""

    def attention_pack_layered(func: AttentionFunction, *args: Any, **options: Any) -> Tensor:
        if LAYERED in options:
            return other(func, *args, **options)
        evaluation = None if is_compiling() else current.evaluation
        handed_down = []

        def beneath(*args: Any, **options: Any) -> Tensor:
            options.pop(LAYERED, None)
            handed_down.append(True)
            return ours(func, *args, **options)

        if evaluation is None:
            return other(beneath, *args, **options, **{LAYERED: True})
        out = evaluation.pass_on(OTHER_NODE, other, beneath, *args, **options, **{LAYERED: True})
        if handed_down:
            evaluation.count(OTHER_NODE, -1)
        return out

    return attention_pack_layered
