"""The installed flash_attn where it is built on Composable Kernel, or else the kernels of `build-ck --kernels`."""

from __future__ import annotations

import math
import os

import torch
from torch import Tensor

from ...kernels import composable
from ...kernels.composable import code_objects, forward
from ...kernels.configs.tile import Tile
from ...system.command import pack_command
from ...system.gpu import detect
from ..backend import Backend, Limits
from ..call import Call, dtype_name
from ..outside import on_device_of
from .flash_attn import COMPOSABLE_KERNEL, FlashAttn

TRITON_SWITCH = "FLASH_ATTENTION_TRITON_AMD_ENABLE"


class BuiltKernels(Backend):
    limits = Limits(max_head_size=max(composable.HEAD_SIZES), other_value_size=True, causal=False)

    def __init__(self) -> None:
        self._found: dict[torch.device, code_objects.KernelSet] = {}  # so that a launch does not ask the disk

    def why_unavailable(self, device: torch.device) -> str | None:
        if (arch := detect(device).arch) not in composable.ARCHS:
            return f"Composable Kernel does not support {arch}"
        if (kernels := code_objects.store().entries().get(arch)) is None:
            return f"its kernels are not built for {arch}; {_how_to_build()}"
        self._found[device] = kernels
        return None

    def refusals(self, call: Call) -> list[str]:
        if reasons := self.limits.refusals(call):
            return reasons
        variant, tokens = _variant(call), max(call.query.shape[2], call.key.shape[2])
        built = self._found[call.query.device].by_variant
        broken = {
            f"its {variant} kernels are not built; {_how_to_build()}": variant not in built,
            # It finds each row's maximum before it scales the scores.
            "it needs a scale above zero": not 0 < call.softmax_scale < math.inf,
            f"it takes up to {forward.MOST_TOKENS:,} tokens": tokens > forward.MOST_TOKENS,
        }
        return [reason for reason, holds in broken.items() if holds]

    def run(self, call: Call, tile: Tile | None, overflow: Tensor | None) -> Tensor:
        kernels = self._found[call.query.device].by_variant[_variant(call)]
        with on_device_of(call.query):
            out, lse = forward.forward(kernels, *call.tensors, call.softmax_scale)
        if call.lse is not None:
            call.lse.copy_(lse)
        return out

    def build(self) -> str:
        built = sorted(code_objects.store().entries().items())
        return "; ".join(f"Composable Kernel for {arch}, {kernels.version}" for arch, kernels in built)


def _how_to_build() -> str:
    return f"`{pack_command('build-ck', '--kernels')}` builds Composable Kernel's in minutes"


def _variant(call: Call) -> str:
    return code_objects.variant_name(dtype_name(call.query.dtype), forward.padded_size(call.query, call.value))


class FlashCk(FlashAttn):
    name = "flash_ck"
    description = "AMD's Composable Kernel, as built by build-ck"

    def __init__(self) -> None:
        self._kernels = BuiltKernels()

    @property
    def _has_wheel(self) -> bool:
        return hasattr(self.module, self.function) and self.flavour() == COMPOSABLE_KERNEL

    def why_unavailable(self, device: torch.device) -> str | None:
        has_kernels = not self._has_wheel and code_objects.store().entries()
        # With neither them nor a flash_attn, a Radeon's owner is told how to build them.
        if (has_kernels or isinstance(self.module, str)) and detect(device).vendor == "amd":
            return self._kernels.why_unavailable(device)
        return super().why_unavailable(device)

    def why_not_on(self, device: torch.device) -> str | None:
        if (flavour := self.flavour()) == COMPOSABLE_KERNEL:
            return super().why_not_on(device)
        reason = f"the installed flash_attn is the {flavour} build, which the flash_attn backend runs"
        if not torch.version.hip:
            return reason
        if os.environ.get(TRITON_SWITCH) == "TRUE":
            reason += f"; {TRITON_SWITCH}=TRUE hides a Composable Kernel build, so unset it if you have one"
        return f"{reason}; {_how_to_build()}"

    def refusals(self, call: Call) -> list[str]:
        return super().refusals(call) if self._has_wheel else self._kernels.refusals(call)

    def run(self, call: Call, tile: Tile | None, overflow: Tensor | None) -> Tensor:
        return (super().run if self._has_wheel else self._kernels.run)(call, tile, overflow)

    def competes(self, device: torch.device) -> bool:
        # With a wheel, flash_attn is the same code.
        return super().competes(device) and bool(code_objects.store().entries()) and not self._has_wheel

    def build(self) -> str:
        return super().build() if self._has_wheel else self._kernels.build()


BACKEND = FlashCk()
