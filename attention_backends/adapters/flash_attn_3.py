"""The installed FlashAttention 3."""

from __future__ import annotations

import torch

from ...system.gpu import detect
from .bases.flash import LaterFlash


class FlashAttn3(LaterFlash):
    name = "flash_attn_3"
    description = "The installed FlashAttention 3, on Hopper"
    distribution = "flash_attn_3"
    package = "flash_attn_interface"

    def why_not_on(self, device: torch.device) -> str | None:
        # A build may leave out Ampere, and its launcher ends the process where it finds no kernel.
        return None if detect(device).arch == "sm90" else "it needs a Hopper GPU"


BACKEND = FlashAttn3()
