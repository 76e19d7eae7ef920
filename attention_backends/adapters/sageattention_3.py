"""The installed SageAttention 3, which computes both products in FP4."""

from __future__ import annotations

import torch
from torch import Tensor

from ...kernels.configs.tile import Tile
from ...system.gpu import detect
from ..backend import Limits, Tolerance
from ..call import Call
from ..outside import Outside, on_device_of

# Rounding normal Q, K and V to FP4 in blocks of 16 costs about 0.17, before its weights are rounded too.
FP4_TOLERANCE = Tolerance(usual=0.35, ceiling=0.6)


class SageAttention3(Outside):
    name = "sageattention_3"
    description = "The installed SageAttention 3, in FP4, on the RTX 50"
    precision = "fp4"
    package = "sageattn3"
    function = "sageattn3_blackwell"
    limits = Limits(max_head_size=None, head_sizes=(64, 128))  # It drops a mask in silence.

    def why_not_on(self, device: torch.device) -> str | None:
        return None if detect(device).arch in ("sm120", "sm121") else "it needs a Blackwell GPU of the RTX 50's kind"

    def competes(self, device: torch.device) -> bool:
        return False

    def tolerance(self, call: Call) -> Tolerance:
        return FP4_TOLERANCE

    def run(self, call: Call, tile: Tile | None, overflow: Tensor | None) -> Tensor:
        query, key, value = call.tensors
        if call.scale is not None:  # It knows only the usual one.
            query = query * (call.scale * query.shape[3] ** 0.5)
        # It has no grouped heads, and subtracts K's mean in place. This always copies.
        group = query.shape[1] // key.shape[1]
        key = key.repeat_interleave(group, 1)
        value = value.repeat_interleave(group, 1) if group > 1 else value
        with on_device_of(query):
            return self.module.sageattn3_blackwell(query, key, value, is_causal=call.causal)


BACKEND = SageAttention3()
