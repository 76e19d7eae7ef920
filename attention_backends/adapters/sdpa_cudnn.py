"""cuDNN's attention, through PyTorch."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.backends.cuda import SDPAParams
from torch.nn.attention import SDPBackend

from ...system.gpu import detect
from ..backend import Limits, before_ampere
from ..call import Call
from .bases.torch_sdpa import FusedSdpa


class SdpaCudnn(FusedSdpa):
    name = "sdpa_cudnn"
    description = "cuDNN's attention kernel, through PyTorch"
    which = SDPBackend.CUDNN_ATTENTION
    limits = Limits(other_value_size=True, masks=True, oblong_causal=True, training=True)

    def why_unavailable(self, device: torch.device) -> str | None:
        gpu = detect(device)
        if gpu.vendor != "nvidia":
            return "it needs an NVIDIA GPU"
        return before_ampere(gpu) if torch.backends.cudnn.is_available() else "this build of torch has no cuDNN"

    def can_use(self, parameters: SDPAParams) -> bool:
        return torch.backends.cuda.can_use_cudnn_attention(parameters)

    def run_operator(self, query: Tensor, key: Tensor, value: Tensor, call: Call) -> tuple[Any, ...]:
        return torch._scaled_dot_product_cudnn_attention(
            query, key, value, None, call.wants_lse, 0.0, call.causal, scale=call.scale
        )


BACKEND = SdpaCudnn()
