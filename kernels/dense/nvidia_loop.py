"""The hot loop for NVIDIA GPUs, over the tiles of keys that need no masking.

Measured on Hopper, none of these is faster: warp specialisation, exp2 as a polynomial, row sums on the tensor cores,
Q in registers, and leaving the loop for each look.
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
    tile_peak,
    tile_products,
    tile_step,
    weigh,
)
from ..launcher.dialect import tl, triton
from ..masking.masks import LOG2_E, pair_biases, run_length, scheduled_tile, tile_biases
from .anchor import Lookout, first_look, last_look, look, move_anchor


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
def sweep_run(
    sums: tl.tuple,
    lookout: Lookout,
    stretch: tl.tensor,
    run: Run,
    queries: Queries,
    keys: Keys,
    addends: Addends,
    ONLINE: tl.constexpr,
    FORM: tl.constexpr,
) -> tl.tuple:
    """Add a run to the sums. ONLINE raises the anchor at each tile, and needs no lookout."""
    # Each tile's weights are multiplied a turn late, so that the product runs beside the next tile's exp2.
    LAGGED: tl.constexpr = FORM.lagged and not ONLINE and (addends.per_key is None or FORM.block_n <= 64)
    acc, total, anchor = sums
    first_visit, first_tile, end_tile = run
    tl.assume(first_tile < end_tile)  # With a way round the loop, ptxas waits for each of Hopper's products in turn.
    # Steps and biases are loaded a tile early. Triton would otherwise stage them in shared memory, behind a barrier.
    next_step = tile_step(keys.steps, first_tile)
    next_bias = None if addends.per_key is None else tile_biases(addends.per_key, first_tile, FORM.block_n)
    pending: tl.tuple = (tl.zeros([FORM.block_m, FORM.block_n], tl.float32),) if LAGGED else ()
    for index in tl.range(first_tile, end_tile, num_stages=None if addends.per_pair is None else FORM.pair_stages):
        tile = tl.cast(index, tl.int32)
        following = tl.minimum(tile + 1, end_tile - 1)
        step = next_step
        next_step = tile_step(keys.steps, following)
        raw, origin, factor = tile_products(queries, load_clear_keys(keys, tile, FORM), keys.steps, tile, step, FORM)
        bias = next_bias
        if addends.per_pair is not None:
            bias = pair_biases(addends.per_pair, tile, FORM.block_n, FORM.mask_aligned) * LOG2_E

        decay = None
        if ONLINE:
            anchor, decay = raise_anchor(anchor, tile_peak(raw, origin, factor, bias))
        elif tile - first_tile + first_visit >= lookout.due:
            held = acc + pending
            if lookout.online == 0:
                held, total, anchor, lookout = look(held, total, anchor, lookout.due, stretch, FORM)
            if lookout.online:
                held, total, anchor = move_anchor(held, total, anchor, tile_peak(raw, origin, factor, bias))
            acc, pending = held[: len(acc)], held[len(acc) :]

        shift = shift_of(anchor, FORM)
        v = load_clear_values(keys, tl.maximum(tile - 1, first_tile) if LAGGED else tile, FORM)
        if LAGGED:
            acc = accumulate(acc, None, pending[0], v, FORM)
        if ONLINE and bias is not None:  # The peak was taken from these scores, so they cost nothing.
            exponents = ((raw - origin) * factor[:, None] + bias) - shift[:, None]
        else:
            exponents = fused_exponents(raw, origin, factor, shift, bias, FORM)
        if addends.per_key is not None:
            next_bias = tile_biases(addends.per_key, following, FORM.block_n)
        weights, total = weigh(total, decay, exponents, FORM)
        if LAGGED:
            pending = (weights,)
        else:
            acc = add_weighted(acc, decay, weights, v, keys, tile, FORM)
    if LAGGED:
        acc = accumulate(acc, None, pending[0], load_clear_values(keys, end_tile - 1, FORM), FORM)
    return (acc, total, anchor), lookout


@triton.jit
def sweep_clear_tiles(
    queries: Queries,
    keys: Keys,
    schedule: tl.tensor,
    count: tl.tensor,
    first_query: tl.tensor,
    stretch: tl.tensor,
    addends: Addends,
    FORM: tl.constexpr,
) -> tl.tuple:
    """The sums of the first `count` visits, and their debt."""
    # A mask of pairs may hide all that a fixed anchor is taken from.
    ONLINE: tl.constexpr = FORM.running_max or addends.per_pair is not None
    sums, lookout = first_look(queries, keys, schedule, count, first_query, stretch, addends.per_key, ONLINE, FORM)
    start = tl.zeros([], tl.int32)
    if schedule is None:
        if count > 0:
            run = Run(start, start, count)
            sums, lookout = sweep_run(sums, lookout, stretch, run, queries, keys, addends, ONLINE, FORM)
    else:
        # Run by run, since looking up each tile would halve the loads that are in flight.
        while start < count:
            first, length = scheduled_tile(schedule, start), run_length(schedule, start, count)
            run = Run(start, first, first + length)
            sums, lookout = sweep_run(sums, lookout, stretch, run, queries, keys, addends, ONLINE, FORM)
            start += length
    return last_look(sums, lookout, stretch, count, FORM)
