"""The hot loop for AMD GPUs, which leaves it for each look at the totals.

Every instruction there takes a turn from the products. So the fixed and the running anchor each get a loop of their
own, with no look inside.
"""

from __future__ import annotations

from ..common.keys import Keys, load_keys, load_values, skip_keys, skip_values
from ..common.softmax import (
    Queries,
    accumulate,
    agreed,
    fused_exponents,
    laid_out_like,
    raise_anchor,
    shift_of,
    tile_peak,
    tile_products,
    tile_step,
    weigh,
)
from ..launcher.dialect import tl, triton
from ..masking.masks import run_length, scheduled_tile, tile_biases
from .anchor import first_look, last_look, look


@triton.jit
def add_run(
    sums: tl.tuple,
    first_tile: tl.tensor,
    length: tl.tensor,
    queries: Queries,
    keys: Keys,
    biases: tl.tensor,
    ONLINE: tl.constexpr,
    FORM: tl.constexpr,
) -> tl.tuple:
    """Add neighbouring tiles to the sums. Only ONLINE moves the anchor."""
    acc, total, anchor = sums
    # Moving the heads takes one addition a turn, and finding a tile by its number takes several.
    k_head = skip_keys(keys.k_head, first_tile.to(tl.int64), FORM)
    v_head = skip_values(keys.v_head, first_tile.to(tl.int64), FORM)
    top = tl.zeros([], tl.int32)
    next_step = tile_step(keys.steps, first_tile)
    has_biases = None if biases is None else agreed((tl.load(biases) != 0).to(tl.int32), FORM) != 0
    for index in range(first_tile, first_tile + length):
        tile = tl.cast(index, tl.int32)
        step = next_step
        next_step = tile_step(keys.steps, tile + 1)  # After the last tile, this is padding.
        raw, origin, factor = tile_products(queries, load_keys(k_head, top, None, FORM), keys.steps, tile, step, FORM)
        decay = None
        if ONLINE:
            if biases is not None:
                products = raw.to(tl.int32, bitcast=True)
                # bf16 seldom comes here, and has no registers for the choice.
                if FORM.value_type.is_bf16() or has_biases:
                    raw = (raw - origin) * factor[:, None] + tile_biases(biases, tile, FORM.block_n)
                    origin, factor = tl.zeros_like(origin), tl.full(factor.shape, 1.0, tl.float32)
                raw = laid_out_like(raw, products)
            anchor, decay = raise_anchor(anchor, tile_peak(raw, origin, factor, None))
        exponents = fused_exponents(raw, origin, factor, shift_of(anchor, FORM), None, FORM)
        if biases is not None and not ONLINE:
            products = exponents.to(tl.int32, bitcast=True)
            if has_biases:
                exponents += tile_biases(biases, tile, FORM.block_n)
            exponents = laid_out_like(exponents, products)
        v = load_values(v_head, top, None, FORM)
        weights, total = weigh(total, decay, exponents, FORM)
        acc = accumulate(acc, decay, weights, v, FORM)
        k_head, v_head = skip_keys(k_head, 1, FORM), skip_values(v_head, 1, FORM)
    return acc, total, anchor


@triton.jit
def next_run(schedule: tl.tensor, start: tl.tensor, end: tl.tensor, FORM: tl.constexpr) -> tl.tuple:
    """The tile of visit `start`, and how many visits before `end` follow each other without a gap."""
    if schedule is None:
        run = start, end - start
    else:
        run = agreed(scheduled_tile(schedule, start), FORM), agreed(run_length(schedule, start, end), FORM)
    return run


@triton.jit
def sweep_stretches(
    queries: Queries,
    keys: Keys,
    schedule: tl.tensor,
    count: tl.tensor,
    first_query: tl.tensor,
    stretch: tl.tensor,
    biases: tl.tensor,
    FORM: tl.constexpr,
) -> tl.tuple:
    """The sums of the first `count` visits, and their debt."""
    ONLINE: tl.constexpr = FORM.running_max
    sums, lookout = first_look(queries, keys, schedule, count, first_query, stretch, biases, ONLINE, FORM)
    hidden_zero = stretch >> 31
    if FORM.held_start:
        queries = Queries(queries.parts, queries.scale, tl.arange(0, FORM.block_m) & hidden_zero)
    if biases is not None and FORM.alternate_keys:  # Unless it seems unaligned, each key's address is computed apart.
        biases += hidden_zero
    start = tl.zeros([], tl.int32)
    if not ONLINE:
        fixed_end = tl.where(lookout.online, 0, count)
        while start < fixed_end:
            first, length = next_run(schedule, start, tl.minimum(count, lookout.due), FORM)
            sums = add_run(sums, first, length, queries, keys, biases, False, FORM)
            start += length
            if (start == lookout.due) & (start < count):
                acc, total, anchor = sums
                acc, total, anchor, lookout = look(acc, total, anchor, lookout.due, stretch, FORM)
                sums, fixed_end = (acc, total, anchor), tl.where(lookout.online, 0, count)
    while start < count:
        first, length = next_run(schedule, start, count, FORM)
        sums = add_run(sums, first, length, queries, keys, biases, True, FORM)
        start = count if schedule is None else start + length
    return last_look(sums, lookout, stretch, count, FORM)
