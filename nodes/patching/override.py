"""The function that ComfyUI calls in place of its attention."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from ...attention_backends import graph_op
from .calls import AttentionFunction, four_dimensional, split_heads
from .compiled import RECEIVER
from .evaluation import Evaluation, current, needs_full_precision

HOOK = "optimized_attention_override"
# A node that chains the override it found brings a call here twice. This keyword marks the first time, which only
# passes it on, so that the backend always runs last.
LAYERED = "_attention_pack_layered"
Override = Callable[..., Tensor]


def make_override(idle: Evaluation) -> Override:
    """`idle` serves the calls that reach the hook from outside a forward pass of the model."""
    attend_in_graph = graph_op.registered()

    def attention_pack_override(
        func: AttentionFunction,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        heads: int,
        mask: Tensor | None = None,
        attn_precision: torch.dtype | None = None,
        skip_reshape: bool = False,
        skip_output_reshape: bool = False,
        **options: Any,
    ) -> Tensor:
        if attn_precision is not None:
            options["attn_precision"] = attn_precision
        evaluation = None if is_compiling() else current.evaluation or idle
        idles = evaluation is not None and evaluation.requests is None and not evaluation.observers
        regular = q.ndim == k.ndim == v.ndim == (4 if skip_reshape else 3) and q.shape[0] == k.shape[0] == v.shape[0]
        if idles or not regular or LAYERED in options:
            if evaluation is not None and LAYERED not in options:
                func = evaluation.uncovered(func)
            return func(
                q, k, v, heads, mask, skip_reshape=skip_reshape, skip_output_reshape=skip_output_reshape, **options
            )

        if not skip_reshape:
            q, k, v = split_heads(q, k, v, heads)
        if not q.dtype == k.dtype == v.dtype:
            k, v = k.to(q.dtype), v.to(q.dtype)
        if mask is not None:
            mask = four_dimensional(mask)
        if evaluation is None:
            precision = [needs_full_precision(options), attn_precision == torch.float32]
            out = attend_in_graph(q, k, v, mask, False, options.get("scale"), RECEIVER, func.__name__, precision)
            out = out.transpose(1, 2)
        else:
            out = evaluation.attend(func, q, k, v, mask, options)
        return out if skip_output_reshape else out.transpose(1, 2).flatten(2)

    return attention_pack_override


def layer(other: Override, ours: Override) -> Override:
    """Another node's override goes on top and is handed ours as its `func`, so whatever it does still happens."""

    def attention_pack_layered(func: AttentionFunction, *args: Any, **options: Any) -> Tensor:
        if LAYERED in options:
            return other(func, *args, **options)

        def beneath(*args: Any, **options: Any) -> Tensor:
            options.pop(LAYERED, None)
            return ours(func, *args, **options)

        return other(beneath, *args, **options, **{LAYERED: True})

    return attention_pack_layered
