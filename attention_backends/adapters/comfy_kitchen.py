"""Comfy Kitchen's INT8 attention, which ComfyUI's --use-ck-attention selects."""

from __future__ import annotations

import torch
from torch import Tensor

from ...kernels.configs.tile import Tile
from ..backend import HALF_DTYPES, INT8, Limits
from ..call import Call
from ..calls.operands import additive_in, aligned, zero_blind_rows
from ..outside import Outside, on_device_of


class ComfyKitchen(Outside):
    name = "comfy_kitchen"
    description = "Comfy Kitchen's INT8 attention"
    precision = INT8
    package = "comfy_kitchen"
    function = "int8_attention"
    limits = Limits(dtypes=(*HALF_DTYPES, torch.float32), masks=True, causal=False)

    def why_not_on(self, device: torch.device) -> str | None:
        if reason := super().why_not_on(device):
            return reason
        if not self.module.int8_attention_is_available(device):
            return "it needs its compiled extension, and a Turing or RDNA3 GPU or later"
        return None

    def run(self, call: Call, tile: Tile | None, overflow: Tensor | None) -> Tensor:
        query, mask = call.query, call.mask
        if mask is not None and mask.is_floating_point():
            mask = additive_in(query.dtype, mask)
        with on_device_of(query):
            out = self.module.int8_attention(*map(_readable, call.tensors), scale=call.scale, attn_mask=mask)
        return out if mask is None else zero_blind_rows(out, mask)


def _readable(tensor: Tensor) -> Tensor:
    """Its quantisers refuse the zero strides of an expanded tensor."""
    return tensor.clone(memory_format=torch.contiguous_format) if 0 in tensor.stride() else aligned(tensor)


BACKEND = ComfyKitchen()
