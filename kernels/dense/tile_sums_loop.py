"""The mainloop for precisions that sum each tile's P·V apart."""

from __future__ import annotations

from ..common.keys import Keys
from ..common.softmax import Queries
from ..common.tile_sums import TileSums, add_tile, empty_tile_sums, scales_of, settled
from ..launcher.dialect import tl, triton
from ..masking.masks import run_length, scheduled_tile
from .anchor import Redo


@triton.jit
def add_tiles(
    sums: TileSums, first_tile: tl.tensor, end_tile: tl.tensor, queries: Queries, keys: Keys, SPEC: tl.constexpr
) -> TileSums:
    if SPEC.scarce_registers:
        for index in tl.range(first_tile, end_tile, disable_licm=True):
            tile = tl.cast(index, tl.int32)
            sums = add_tile(sums, queries, keys, tile, scales_of(keys, tile), None, SPEC)
    elif first_tile < end_tile:
        next_scales = scales_of(keys, first_tile)  # a tile early, or Triton would stage them in shared memory
        for index in range(first_tile, end_tile):
            tile = tl.cast(index, tl.int32)
            scales, next_scales = next_scales, scales_of(keys, tl.minimum(tile + 1, end_tile - 1))
            sums = add_tile(sums, queries, keys, tile, scales, None, SPEC)
    return sums


@triton.jit
def tile_sums_mainloop(
    queries: Queries, keys: Keys, schedule: tl.tensor, count: tl.tensor, SPEC: tl.constexpr
) -> tl.tuple:
    """The sums of the first `count` visits, and what to redo, which is all of them if any sum is not finite."""
    sums = empty_tile_sums(SPEC)
    start = tl.zeros([], tl.int32)
    if schedule is None:
        sums = add_tiles(sums, start, count, queries, keys, SPEC)
    else:
        while start < count:
            first, length = scheduled_tile(schedule, start), run_length(schedule, start, count)
            sums = add_tiles(sums, first, first + length, queries, keys, SPEC)
            start += length
    whole, failed = settled(sums, SPEC)
    none = tl.zeros([], tl.int32)
    return whole, Redo(tl.where(failed, 0, count), none, none, tl.zeros([SPEC.block_m], tl.int1))
