"""The mainloop for NVIDIA GPUs, over the tiles of keys that need no masking.

The overflow check is a branch inside the loop: leaving the loop for it is no faster here.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from ..common.keys import Keys, load_clear_keys, load_clear_values
from ..common.softmax import (
    Queries,
    accumulate,
    add_weighted,
    fused_exponents,
    raise_anchor,
    shift_of,
    softmax_weights,
    tile_products,
    tile_row_max,
    tile_scale,
)
from ..launcher.dialect import tl, triton
from ..masking.masks import LOG2_E, pair_biases, run_length, scheduled_tile, tile_biases
from .anchor import OverflowCheck, check_overflow, final_check, move_anchor, start_sums


class Addends(NamedTuple):
    """What a mask adds to the scores of clear tiles. At most one of them is not None."""

    per_key: tl.tensor
    per_pair: Any  # MaskRows


class Run(NamedTuple):
    """Neighbouring tiles, at least one."""

    first_visit: tl.tensor
    first_tile: tl.tensor
    end_tile: tl.tensor


@triton.jit
def add_run(
    sums: tl.tuple,
    check: OverflowCheck,
    interval: tl.tensor,
    run: Run,
    queries: Queries,
    keys: Keys,
    addends: Addends,
    ONLINE: tl.constexpr,
    SPEC: tl.constexpr,
) -> tl.tuple:
    """Add a run to the sums. ONLINE raises the anchor at each tile, and needs no overflow check."""
    # Each tile's weights are multiplied a turn late, so that the product runs beside the next tile's exp2.
    LAGGED: tl.constexpr = SPEC.lagged and not ONLINE and (addends.per_key is None or SPEC.block_n <= 64)
    acc, row_sum, anchor = sums
    first_visit, first_tile, end_tile = run
    tl.assume(first_tile < end_tile)  # With a way round the loop, ptxas waits for each of Hopper's products in turn.
    # Scales and biases are loaded a tile early, or Triton would stage them in shared memory, behind a barrier.
    next_k_scale = tile_scale(keys.scales, first_tile)
    next_bias = None if addends.per_key is None else tile_biases(addends.per_key, first_tile, SPEC.block_n)
    pending: tl.tuple = (tl.zeros([SPEC.block_m, SPEC.block_n], tl.float32),) if LAGGED else ()
    for index in tl.range(first_tile, end_tile, num_stages=None if addends.per_pair is None else SPEC.pair_stages):
        tile = tl.cast(index, tl.int32)
        following = tl.minimum(tile + 1, end_tile - 1)
        k_scale = next_k_scale
        next_k_scale = tile_scale(keys.scales, following)
        raw, origin, factor = tile_products(
            queries, load_clear_keys(keys, tile, SPEC), keys.scales, tile, k_scale, SPEC
        )
        bias = next_bias
        if addends.per_pair is not None:
            bias = pair_biases(addends.per_pair, tile, SPEC.block_n, SPEC.mask_aligned) * LOG2_E

        rescale = None
        if ONLINE:
            anchor, rescale = raise_anchor(anchor, tile_row_max(raw, origin, factor, bias))
        elif tile - first_tile + first_visit >= check.due:
            held = acc + pending
            if check.online == 0:
                held, row_sum, anchor, check = check_overflow(held, row_sum, anchor, check.due, interval, SPEC)
            if check.online:
                held, row_sum, anchor = move_anchor(held, row_sum, anchor, tile_row_max(raw, origin, factor, bias))
            acc, pending = held[: len(acc)], held[len(acc) :]

        shift = shift_of(anchor, SPEC)
        v = load_clear_values(keys, tl.maximum(tile - 1, first_tile) if LAGGED else tile, SPEC)
        if LAGGED:
            acc = accumulate(acc, None, pending[0], v, SPEC)
        if ONLINE and bias is not None:  # The peak was taken from these scores, so they cost nothing.
            exponents = ((raw - origin) * factor[:, None] + bias) - shift[:, None]
        else:
            exponents = fused_exponents(raw, origin, factor, shift, bias, SPEC)
        if addends.per_key is not None:
            next_bias = tile_biases(addends.per_key, following, SPEC.block_n)
        weights, row_sum = softmax_weights(row_sum, rescale, exponents, SPEC)
        if LAGGED:
            pending = (weights,)
        else:
            acc = add_weighted(acc, rescale, weights, v, keys, tile, SPEC)
    if LAGGED:
        acc = accumulate(acc, None, pending[0], load_clear_values(keys, end_tile - 1, SPEC), SPEC)
    return (acc, row_sum, anchor), check


@triton.jit
def nvidia_mainloop(
    queries: Queries,
    keys: Keys,
    schedule: tl.tensor,
    count: tl.tensor,
    first_query: tl.tensor,
    interval: tl.tensor,
    addends: Addends,
    SPEC: tl.constexpr,
) -> tl.tuple:
    """The sums of the first `count` visits, and what to redo."""
    # A mask of pairs may hide all that a fixed anchor is taken from.
    ONLINE: tl.constexpr = SPEC.running_max or addends.per_pair is not None
    sums, check = start_sums(queries, keys, schedule, count, first_query, interval, addends.per_key, ONLINE, SPEC)
    start = tl.zeros([], tl.int32)
    if schedule is None:
        if count > 0:
            run = Run(start, start, count)
            sums, check = add_run(sums, check, interval, run, queries, keys, addends, ONLINE, SPEC)
    else:
        # Run by run, since looking up each tile would halve the loads that are in flight.
        while start < count:
            first, length = scheduled_tile(schedule, start), run_length(schedule, start, count)
            run = Run(start, first, first + length)
            sums, check = add_run(sums, check, interval, run, queries, keys, addends, ONLINE, SPEC)
            start += length
    return final_check(sums, check, interval, count, SPEC)
