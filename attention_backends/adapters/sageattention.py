"""The installed sageattention, 1.x or 2.x."""

from __future__ import annotations

import torch
from torch import Tensor

from ...kernels.configs.tile import Tile
from ..backend import INT8, Limits
from ..call import Call
from ..calls.operands import aligned
from ..outside import Outside, on_device_of

# Both versions drop a mask in silence.
VERSION_1_LIMITS = Limits(max_head_size=None, head_sizes=(64, 96, 128))
VERSION_2_LIMITS = Limits(max_head_size=128)
OFFSET_LIMIT = 2**31  # Its Triton kernels count elements in 32 bits.
# Version 1 lets the padding of its last key tile into the softmax: 77 keys come out 28% wrong.
KEY_TILE = 64
MOST_PADDING = 0.02


class SageAttention(Outside):
    name = "sageattention"
    description = "The installed sageattention package"
    precision = INT8
    package = "sageattention"
    function = "sageattn"
    gives_lse = True

    @property
    def is_version_1(self) -> bool:
        return not hasattr(self.module, "sageattn_qk_int8_pv_fp16_triton")

    def why_unavailable(self, device: torch.device) -> str | None:
        if getattr(self.module, "is_attention_pack", False):
            return "the sageattention package is not installed, and the pack's stand-in for it runs sage_triton"
        return super().why_unavailable(device)

    def refusals(self, call: Call) -> list[str]:
        reasons = (VERSION_1_LIMITS if self.is_version_1 else VERSION_2_LIMITS).refusals(call)
        keys = call.key.shape[2]
        if self.is_version_1 and -keys % KEY_TILE > keys * MOST_PADDING:
            reasons.append(f"version 1 is inexact on few keys, unless they are a multiple of {KEY_TILE}")
        if max(call.query.numel(), call.key.numel()) >= OFFSET_LIMIT:
            reasons.append("it takes fewer than 2^31 elements")
        return reasons

    def run(self, call: Call, tile: Tile | None, overflow: Tensor | None) -> Tensor:
        query, key, value = (_addressable(aligned(tensor)) for tensor in call.tensors)
        options = {"return_lse": True} if call.wants_lse else {}
        if self.is_version_1:  # It would subtract the mean from the caller's K, in place.
            key, options = key - key.mean(2, keepdim=True), {"smooth_k": False}
        with on_device_of(query):
            out = self.module.sageattn(
                query.transpose(1, 2),
                key.transpose(1, 2),
                value.transpose(1, 2),
                tensor_layout="NHD",
                is_causal=call.causal,
                sm_scale=call.scale,
                **options,
            )
        if call.lse is not None:
            out, lse = out
            call.lse.copy_(lse)
        return out.transpose(1, 2)

    def lse_refusals(self, call: Call) -> list[str]:
        return ["version 1 gives no log-sum-exp"] if self.is_version_1 else super().lse_refusals(call)


def _addressable(tensor: Tensor) -> Tensor:
    span = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor if span < OFFSET_LIMIT else tensor.clone(memory_format=torch.contiguous_format)


BACKEND = SageAttention()
