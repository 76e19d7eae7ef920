"""The selector under torch.compile: one opaque op in the graph.

ComfyUI's compile node drops every guard on transformer_options, so one graph serves all selections and steps, and
even runs with no selector. The op therefore holds nothing of a selection, and looks up the current evaluation.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import comfy.ldm.modules.attention as comfy_attention

from .evaluation import Evaluation, current

_compiled_anew: set[type] = set()


@functools.cache
def graph_op() -> Callable[..., Tensor]:
    """Registered on first use: that takes a tenth of a second, which ComfyUI's start is spared."""
    namespace = re.sub(r"\W", "_", f"nodes_{__name__}", flags=re.ASCII)
    # A replayed CUDA graph would run no Python, and so neither the step range nor the guard.
    tags: dict[str, Any] = {"tags": [torch.Tag.cudagraph_unsafe]} if torch.__version__ >= "2.8" else {}
    op = torch.library.custom_op(f"{namespace}::attention", _attend, mutates_args=(), **tags)
    op.register_fake(_output_like)
    return op


def _attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    scale: float | None,
    full_precision: bool,
    upcast: bool,
    function_name: str,
) -> Tensor:
    """Returns contiguous B, N, H, D."""
    options: dict[str, Any] = {"_inside_attn_wrapper": True, "enable_gqa": query.shape[1] != key.shape[1]}
    if scale is not None:
        options["scale"] = scale
    if full_precision:
        options["low_precision_attention"] = False
    if upcast:
        options["attn_precision"] = torch.float32
    function = getattr(comfy_attention, function_name, comfy_attention.optimized_attention)
    evaluation = current.evaluation or Evaluation()
    return evaluation.attend(function, query, key, value, mask, options).transpose(1, 2).contiguous()


def _output_like(query: Tensor, key: Tensor, value: Tensor, *_: Any) -> Tensor:
    batch, heads, queries, _head_size = query.shape
    return query.new_empty(batch, queries, heads, value.shape[3])


def drop_graphs_without_op(model: Any, evaluation: Evaluation) -> bool:
    """After a pass that made no call: a graph from before the selector was added lacks the op.

    Done once per class of model, since some never call the override.
    """
    if evaluation.calls or evaluation.uncovered_calls:
        return False
    compiled = {type(module._orig_mod) for module in model.modules() if hasattr(module, "_orig_mod")}
    if compiled <= _compiled_anew:
        return False
    _compiled_anew.update(compiled)
    torch.compiler.reset()
    return True
