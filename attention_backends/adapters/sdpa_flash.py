"""PyTorch's FlashAttention kernel, which on ROCm is AOTriton's."""

from __future__ import annotations

import dataclasses
from typing import Any

import torch
from torch import Tensor
from torch.backends.cuda import SDPAParams
from torch.nn.attention import SDPBackend

from ...system.gpu import detect
from ..backend import NO_LIMITS, Limits, before_ampere
from ..call import Call
from .bases.torch_sdpa import FusedSdpa

CPU_LIMITS = dataclasses.replace(NO_LIMITS, other_value_size=False, training=False)


class SdpaFlash(FusedSdpa):
    name = "sdpa_flash"
    description = "PyTorch's FlashAttention kernel (AOTriton on ROCm)"
    which = SDPBackend.FLASH_ATTENTION
    limits = Limits(max_head_size=None, training=True)

    def why_unavailable(self, device: torch.device) -> str | None:
        if device.type != "cuda":
            return None if device.type == "cpu" else super().why_unavailable(device)
        if not torch.backends.cuda.is_flash_attention_available():
            return "this build of torch has no FlashAttention"
        return before_ampere(detect(device))

    def refusals(self, call: Call) -> list[str]:
        if call.query.is_cuda:
            return super().refusals(call)
        strided = any(tensor.stride(3) != 1 for tensor in call.tensors)
        return CPU_LIMITS.refusals(call) + ["it needs contiguous channels"] * strided

    def can_use(self, parameters: SDPAParams) -> bool:
        return torch.backends.cuda.can_use_flash_attention(parameters)

    def run_operator(self, query: Tensor, key: Tensor, value: Tensor, call: Call) -> tuple[Any, ...]:
        if query.is_cpu:
            return torch._scaled_dot_product_flash_attention_for_cpu(
                query, key, value, 0.0, call.causal, scale=call.scale
            )
        return torch._scaled_dot_product_flash_attention(query, key, value, 0.0, call.causal, scale=call.scale)


BACKEND = SdpaFlash()
