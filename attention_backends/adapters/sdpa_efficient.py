"""PyTorch's memory-efficient kernel, which on ROCm is AOTriton's."""

from __future__ import annotations

import dataclasses
from typing import Any

import torch
from torch import Tensor
from torch.backends.cuda import SDPAParams
from torch.nn.attention import SDPBackend

from ..backend import HALF_DTYPES, NO_LIMITS
from ..call import Call
from .bases.torch_sdpa import FusedSdpa


class SdpaEfficient(FusedSdpa):
    name = "sdpa_efficient"
    description = "PyTorch's memory-efficient kernel (AOTriton on ROCm)"
    which = SDPBackend.EFFICIENT_ATTENTION
    limits = dataclasses.replace(NO_LIMITS, dtypes=(*HALF_DTYPES, torch.float32))
    takes_groups = False

    def can_use(self, parameters: SDPAParams) -> bool:
        return torch.backends.cuda.can_use_efficient_attention(parameters)

    def run_operator(self, query: Tensor, key: Tensor, value: Tensor, call: Call) -> tuple[Any, ...]:
        return torch._scaled_dot_product_efficient_attention(
            query, key, value, None, call.wants_lse, 0.0, call.causal, scale=call.scale
        )


BACKEND = SdpaEfficient()
