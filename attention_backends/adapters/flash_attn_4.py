"""The installed FlashAttention 4, which compiles its kernels on first use."""

from __future__ import annotations

import torch

from ...system.gpu import BLACKWELL_FAMILIES, detect
from ..backend import Limits
from ..call import Call
from .bases.flash import LaterFlash

BLACKWELL_LIMITS = Limits(max_head_size=128)


class FlashAttn4(LaterFlash):
    name = "flash_attn_4"
    description = "The installed FlashAttention 4, on Hopper and Blackwell"
    distribution = "flash-attn-4"
    package = "flash_attn.cute"
    lse_keyword = "return_lse"

    def why_not_on(self, device: torch.device) -> str | None:
        return (
            None if detect(device).family in ("hopper", *BLACKWELL_FAMILIES) else "it needs a Hopper or Blackwell GPU"
        )

    def refusals(self, call: Call) -> list[str]:
        narrower = BLACKWELL_LIMITS.refusals(call) if detect(call.query.device).family in BLACKWELL_FAMILIES else []
        return narrower or super().refusals(call)


BACKEND = FlashAttn4()
