"""Our FlashAttention-2 kernel."""

from dataclasses import replace

from ...kernels import MAX_HEAD_SIZE, MAX_WIDE_HEAD_SIZE, is_wide
from ...kernels.configs import tile_choice
from ...kernels.configs.tile import Tile
from ...system.gpu import detect
from ..call import Call
from .bases.bundled import Bundled, is_many_short


class Fa2Triton(Bundled):
    name = "fa2_triton"
    description = "The pack's FlashAttention-2 kernel"
    kernel = "fa2"
    limits = replace(Bundled.limits, max_head_size=MAX_WIDE_HEAD_SIZE)

    def refusals(self, call: Call) -> list[str]:
        wide = is_wide(call.query.shape[3], call.value.shape[3])
        words = f"above head size {MAX_HEAD_SIZE} it takes no mask and has no causal attention"
        return super().refusals(call) + [words] * (wide and call.masking != "unmasked")

    def tiles(self, call: Call, hand_set: Tile | None = None) -> tuple[Tile, ...]:
        tiles, head_size = super().tiles(call, hand_set), max(call.query.shape[3], call.value.shape[3])
        if hand_set or is_wide(head_size) or not is_many_short(call):
            return tiles
        return tuple(dict.fromkeys((tile_choice.short_tile(detect(call.query.device), head_size), *tiles)))


BACKEND = Fa2Triton()
