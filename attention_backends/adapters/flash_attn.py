"""The installed flash_attn, whichever of its three builds it is."""

from __future__ import annotations

import torch
from torch import Tensor

from ...kernels.configs.tile import Tile
from ...system.gpu import detect
from ..backend import before_ampere
from ..call import Call
from ..calls.operands import aligned
from ..outside import Outside, on_device_of

CUDA, COMPOSABLE_KERNEL, AMD_TRITON = "CUDA", "Composable Kernel", "AMD Triton"


class FlashAttn(Outside):
    name = "flash_attn"
    description = "The installed flash_attn package"
    package = "flash_attn"
    function = "flash_attn_func"
    gives_lse = True

    def flavour(self) -> str:
        # The Composable Kernel extension is also called flash_attn_2_cuda, so only torch tells those two apart.
        if getattr(getattr(self.module, "flash_attn_interface", None), "USE_TRITON_ROCM", False):
            return AMD_TRITON
        return COMPOSABLE_KERNEL if torch.version.hip else CUDA

    def why_not_on(self, device: torch.device) -> str | None:
        return super().why_not_on(device) or before_ampere(detect(device))

    def run(self, call: Call, tile: Tile | None, overflow: Tensor | None) -> Tensor:
        query, key, value = (aligned(tensor).transpose(1, 2) for tensor in call.tensors)  # It takes B, N, H, D.
        with on_device_of(query):
            out = self.module.flash_attn_func(query, key, value, softmax_scale=call.scale, causal=call.causal)
        return out.transpose(1, 2)

    def run_with_lse(self, call: Call, tile: Tile | None, overflow: Tensor | None) -> tuple[Tensor, Tensor]:
        query, key, value = (aligned(tensor).transpose(1, 2) for tensor in call.tensors)
        with on_device_of(query):
            out, lse, *_ = self.module.flash_attn_func(
                query, key, value, softmax_scale=call.scale, causal=call.causal, return_attn_probs=True
            )
        return out.transpose(1, 2), lse

    def build(self) -> str:
        if isinstance(self.module, str):
            return ""
        return f"{super().build() or self.package}, {self.flavour()} build"


BACKEND = FlashAttn()
