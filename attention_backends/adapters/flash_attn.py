"""The installed flash_attn, whichever of its three builds it is."""

from __future__ import annotations

import torch

from ...system.gpu import detect
from ..backend import before_ampere
from .bases.flash import Flash

CUDA, COMPOSABLE_KERNEL, AMD_TRITON = "CUDA", "Composable Kernel", "AMD Triton"


class FlashAttn(Flash):
    name = "flash_attn"
    description = "The installed flash_attn package"
    package = "flash_attn"

    def flavour(self) -> str:
        # The Composable Kernel extension is also called flash_attn_2_cuda, so only torch tells those two apart.
        if getattr(getattr(self.module, "flash_attn_interface", None), "USE_TRITON_ROCM", False):
            return AMD_TRITON
        return COMPOSABLE_KERNEL if torch.version.hip else CUDA

    def why_not_on(self, device: torch.device) -> str | None:
        return super().why_not_on(device) or before_ampere(detect(device))

    def build(self) -> str:
        if isinstance(self.module, str):
            return ""
        return f"{super().build() or self.package}, {self.flavour()} build"


BACKEND = FlashAttn()
