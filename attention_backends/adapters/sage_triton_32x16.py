"""Our SageAttention kernel, pinned to the tuning that Radeon users know."""

from __future__ import annotations

import torch

from ...kernels.configs import tile_choice
from ...kernels.configs.tile import Tile
from ...system.gpu import detect
from ..backend import INT8
from ..call import Call
from .bases.bundled import Bundled


class SageTriton32x16(Bundled):
    name = "sage_triton_32x16"
    description = "The pack's SageAttention kernel, pinned to the 32×16 tile"
    precision = INT8
    kernel = "sage"

    def ladder(self, device: torch.device, head_size: int, keys: int | None = None) -> tuple[Tile, ...]:
        return tile_choice.pinned_32x16(detect(device), head_size)

    def tiles(self, call: Call, hand_set: Tile | None = None) -> tuple[Tile, ...]:
        return super().tiles(call)

    def competes(self, device: torch.device) -> bool:
        # On NVIDIA so small a tile cannot win, and racing it would cost a compile.
        return super().competes(device) and detect(device).vendor == "amd"


BACKEND = SageTriton32x16()
