"""The hot loop for precisions that sum each tile's P·V apart.

A second loop without the branches for uneven keys measured slower.
"""

from __future__ import annotations

from ..common.keys import Keys
from ..common.softmax import Queries
from ..common.tile_sums import TileSums, add_tile, empty_tile_sums, settled, steps_of
from ..launcher.dialect import tl, triton
from ..masking.masks import run_length, scheduled_tile
from .anchor import Debt


@triton.jit
def add_tiles(
    sums: TileSums, first_tile: tl.tensor, end_tile: tl.tensor, queries: Queries, keys: Keys, FORM: tl.constexpr
) -> TileSums:
    if FORM.scarce_registers:
        for index in tl.range(first_tile, end_tile, disable_licm=True):
            tile = tl.cast(index, tl.int32)
            sums = add_tile(sums, queries, keys, tile, steps_of(keys, tile), None, FORM)
    elif first_tile < end_tile:
        next_steps = steps_of(keys, first_tile)  # a tile early, or Triton would stage them in shared memory
        for index in range(first_tile, end_tile):
            tile = tl.cast(index, tl.int32)
            steps, next_steps = next_steps, steps_of(keys, tl.minimum(tile + 1, end_tile - 1))
            sums = add_tile(sums, queries, keys, tile, steps, None, FORM)
    return sums


@triton.jit
def sweep_tile_sums(
    queries: Queries, keys: Keys, schedule: tl.tensor, count: tl.tensor, FORM: tl.constexpr
) -> tl.tuple:
    """The sums of the first `count` visits, and their debt. If any is not finite, all are left to the slower loop."""
    sums = empty_tile_sums(FORM)
    start = tl.zeros([], tl.int32)
    if schedule is None:
        sums = add_tiles(sums, start, count, queries, keys, FORM)
    else:
        while start < count:
            first, length = scheduled_tile(schedule, start), run_length(schedule, start, count)
            sums = add_tiles(sums, first, first + length, queries, keys, FORM)
            start += length
    whole, failed = settled(sums, FORM)
    none = tl.zeros([], tl.int32)
    return whole, Debt(tl.where(failed, 0, count), none, none, tl.zeros([FORM.block_m], tl.int1))
