"""The installed flash_attn, only when it is built on Composable Kernel."""

from __future__ import annotations

import os

import torch

from ...system.command import pack_command
from .flash_attn import COMPOSABLE_KERNEL, FlashAttn

TRITON_SWITCH = "FLASH_ATTENTION_TRITON_AMD_ENABLE"


class FlashCk(FlashAttn):
    name = "flash_ck"
    description = "The installed flash_attn package, when built on Composable Kernel"

    def why_not_on(self, device: torch.device) -> str | None:
        if (flavour := self.flavour()) == COMPOSABLE_KERNEL:
            return super().why_not_on(device)
        reason = f"the installed flash_attn is the {flavour} build, which the flash_attn backend runs"
        if not torch.version.hip:
            return reason
        if os.environ.get(TRITON_SWITCH) == "TRUE":
            return f"{reason}; {TRITON_SWITCH}=TRUE hides a Composable Kernel build, so unset it if you have one"
        return f"{reason}; `{pack_command('build-ck')}` builds the Composable Kernel one"

    def competes(self, device: torch.device) -> bool:
        return False  # flash_attn is the same code.


BACKEND = FlashCk()
