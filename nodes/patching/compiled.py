"""The selector under torch.compile: one opaque op in the graph.

ComfyUI's compile node drops every guard on transformer_options, so one graph serves all selections and steps, and
even runs with no selector. The op therefore holds nothing of a selection, and looks up the current evaluation.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

import comfy.ldm.modules.attention as comfy_attention

from ...attention_backends import graph_op
from ...attention_backends.call import Call
from .evaluation import Evaluation, current

_compiled_anew: set[type] = set()
RECEIVER = "comfyui"


def _attend(call: Call, function_name: str, flags: list[bool]) -> Tensor:
    (query, key, value), scale, (full_precision, upcast) = call.tensors, call.scale, flags
    options: dict[str, Any] = {"_inside_attn_wrapper": True, "enable_gqa": query.shape[1] != key.shape[1]}
    if scale is not None:
        options["scale"] = scale
    if full_precision:
        options["low_precision_attention"] = False
    if upcast:
        options["attn_precision"] = torch.float32
    function = getattr(comfy_attention, function_name, comfy_attention.optimized_attention)
    evaluation = current.evaluation or Evaluation()
    return evaluation.attend(function, query, key, value, call.mask, options)


graph_op.RECEIVERS[RECEIVER] = _attend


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
