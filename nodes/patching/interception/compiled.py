"""The selector under torch.compile: one opaque op in the graph.

ComfyUI's compile node drops every guard on transformer_options, so one graph serves all selections and steps. The op
therefore holds nothing of a selection, and looks up the current evaluation.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import comfy.ldm.modules.attention as comfy_attention

from ....attention_backends.call import Call
from ....attention_backends.function import graph_op
from ..forward_pass.calls import HOOK
from ..forward_pass.evaluation import Evaluation, needs_full_precision
from .ambient import evaluation_in_force

RECEIVER = "comfyui"
PYTORCH = "scaled_dot_product_attention"  # in place of the name of one of ComfyUI's functions

_op: Callable[..., Tensor]


def register() -> None:
    """Before anything is traced. It takes a tenth of a second, which ComfyUI's start is spared."""
    global _op
    graph_op.RECEIVERS[RECEIVER] = _receive
    _op = graph_op.registered()


def attend_in_graph(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, causal: bool, name: str, options: dict[str, Any]
) -> Tensor:
    upcast = options.get("attn_precision") == torch.float32
    has_options = len(options.get("transformer_options") or ()) > 0  # torch 2.11 cannot trace bool() of a dict.
    flags = [needs_full_precision(options), upcast, has_options]
    return _op(query, key, value, mask, causal, options.get("scale"), RECEIVER, name, flags).transpose(1, 2)


def _receive(call: Call, name: str, flags: list[bool]) -> Tensor:
    evaluation = evaluation_in_force() or Evaluation()
    if name == PYTORCH:
        return evaluation.attend(call, None)
    full_precision, upcast, sees_override = flags
    options: dict[str, Any] = {"_inside_attn_wrapper": True, "enable_gqa": call.grouped}
    if call.scale is not None:
        options["scale"] = call.scale
    if full_precision:
        options["low_precision_attention"] = False
    if upcast:
        options["attn_precision"] = torch.float32
    if sees_override and HOOK in evaluation.transformer_options:
        options["transformer_options"] = evaluation.transformer_options
    function = getattr(comfy_attention, name, comfy_attention.optimized_attention)
    return evaluation.attend(call._replace(extras=options), function)
