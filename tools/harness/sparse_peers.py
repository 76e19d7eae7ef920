"""Comfy Kitchen's sparse kernels, which ComfyUI's own sparse attention node runs. Only for comparison."""

from __future__ import annotations

import inspect
from typing import Any

import torch
from torch import Tensor

from ...attention_backends.backend import HALF_DTYPES, Limits, Unsupported
from ...attention_backends.call import Call
from ...attention_backends.outside import load, on_device_of
from .lineup import SOL, SPARK

SETTINGS: dict[str, dict[str, Any]] = {
    SOL: {"tau": 1.3, "token_aug": 256},  # the defaults of ComfyUI's node
    SPARK: {"topk_ratio": 0.1, "key_order_from": 0},
}
LIMITS = Limits(HALF_DTYPES, head_sizes=(128,), causal=False)


def unavailable(device: torch.device) -> dict[str, str]:
    kitchen = load("comfy_kitchen")
    if isinstance(kitchen, str):
        return dict.fromkeys(SETTINGS, kitchen)
    known = inspect.signature(kitchen.sol_attn).parameters if hasattr(kitchen, "sol_attn_is_available") else {}
    reasons = {name: "it needs a newer comfy-kitchen" for name, asked in SETTINGS.items() if asked.keys() - known}
    if known and not (device.type == "cuda" and kitchen.sol_attn_is_available(device)):
        return dict.fromkeys(SETTINGS, "comfy-kitchen has no sparse kernel for this GPU")
    return reasons


def refusals(call: Call) -> list[str]:
    is_self_attention = call.query.shape == call.key.shape
    return LIMITS.refusals(call) + ["it takes only self attention"] * (not is_self_attention)


def run(name: str, call: Call) -> Tensor:
    if reasons := refusals(call):
        raise Unsupported(", and ".join(reasons))
    with on_device_of(call.query):
        tensors = (tensor.transpose(1, 2) for tensor in call.tensors)
        return load("comfy_kitchen").sol_attn(*tensors, scale=call.scale, **SETTINGS[name]).transpose(1, 2)
