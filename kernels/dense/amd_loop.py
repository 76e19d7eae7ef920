"""The mainloop for AMD GPUs, which is left for each overflow check.

Every instruction there takes a turn from the products. So the fixed anchor and the running max each get a loop of
their own, with no check inside.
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
    softmax_weights,
    tile_products,
    tile_row_max,
    tile_scale,
)
from ..launcher.dialect import tl, triton
from ..masking.masks import run_length, scheduled_tile, tile_biases
from .anchor import check_overflow, final_check, start_sums


@triton.jit
def add_run(
    sums: tl.tuple,
    first_tile: tl.tensor,
    length: tl.tensor,
    queries: Queries,
    keys: Keys,
    biases: tl.tensor,
    ONLINE: tl.constexpr,
    SPEC: tl.constexpr,
) -> tl.tuple:
    """Add neighbouring tiles to the sums. Only ONLINE moves the anchor."""
    acc, row_sum, anchor = sums
    # Moving the heads takes one addition a turn, and finding a tile by its number takes several.
    k_head = skip_keys(keys.k_head, first_tile.to(tl.int64), SPEC)
    v_head = skip_values(keys.v_head, first_tile.to(tl.int64), SPEC)
    top = tl.zeros([], tl.int32)
    next_k_scale = tile_scale(keys.scales, first_tile)
    has_biases = None if biases is None else agreed((tl.load(biases) != 0).to(tl.int32), SPEC) != 0
    for index in range(first_tile, first_tile + length):
        tile = tl.cast(index, tl.int32)
        k_scale = next_k_scale
        next_k_scale = tile_scale(keys.scales, tile + 1)  # After the last tile, this is padding.
        raw, origin, factor = tile_products(
            queries, load_keys(k_head, top, None, SPEC), keys.scales, tile, k_scale, SPEC
        )
        rescale = None
        if ONLINE:
            if biases is not None:
                products = raw.to(tl.int32, bitcast=True)
                # bf16 seldom comes here, and has no registers for the choice.
                if SPEC.value_type.is_bf16() or has_biases:
                    raw = (raw - origin) * factor[:, None] + tile_biases(biases, tile, SPEC.block_n)
                    origin, factor = tl.zeros_like(origin), tl.full(factor.shape, 1.0, tl.float32)
                raw = laid_out_like(raw, products)
            anchor, rescale = raise_anchor(anchor, tile_row_max(raw, origin, factor, None))
        exponents = fused_exponents(raw, origin, factor, shift_of(anchor, SPEC), None, SPEC)
        if biases is not None and not ONLINE:
            products = exponents.to(tl.int32, bitcast=True)
            if has_biases:
                exponents += tile_biases(biases, tile, SPEC.block_n)
            exponents = laid_out_like(exponents, products)
        v = load_values(v_head, top, None, SPEC)
        weights, row_sum = softmax_weights(row_sum, rescale, exponents, SPEC)
        acc = accumulate(acc, rescale, weights, v, SPEC)
        k_head, v_head = skip_keys(k_head, 1, SPEC), skip_values(v_head, 1, SPEC)
    return acc, row_sum, anchor


@triton.jit
def next_run(schedule: tl.tensor, start: tl.tensor, end: tl.tensor, SPEC: tl.constexpr) -> tl.tuple:
    """The tile of visit `start`, and how many visits before `end` follow each other without a gap."""
    if schedule is None:
        run = start, end - start
    else:
        run = agreed(scheduled_tile(schedule, start), SPEC), agreed(run_length(schedule, start, end), SPEC)
    return run


@triton.jit
def amd_mainloop(
    queries: Queries,
    keys: Keys,
    schedule: tl.tensor,
    count: tl.tensor,
    first_query: tl.tensor,
    interval: tl.tensor,
    biases: tl.tensor,
    SPEC: tl.constexpr,
) -> tl.tuple:
    """The sums of the first `count` visits, and what to redo."""
    ONLINE: tl.constexpr = SPEC.running_max
    sums, check = start_sums(queries, keys, schedule, count, first_query, interval, biases, ONLINE, SPEC)
    hidden_zero = interval >> 31
    if SPEC.held_start:
        queries = Queries(queries.parts, queries.scale, tl.arange(0, SPEC.block_m) & hidden_zero)
    if biases is not None and SPEC.alternate_keys:  # Unless it seems unaligned, each key's address is computed apart.
        biases += hidden_zero
    start = tl.zeros([], tl.int32)
    if not ONLINE:
        fixed_end = tl.where(check.online, 0, count)
        while start < fixed_end:
            first, length = next_run(schedule, start, tl.minimum(count, check.due), SPEC)
            sums = add_run(sums, first, length, queries, keys, biases, False, SPEC)
            start += length
            if (start == check.due) & (start < count):
                acc, row_sum, anchor = sums
                acc, row_sum, anchor, check = check_overflow(acc, row_sum, anchor, check.due, interval, SPEC)
                sums, fixed_end = (acc, row_sum, anchor), tl.where(check.online, 0, count)
    while start < count:
        first, length = next_run(schedule, start, count, SPEC)
        sums = add_run(sums, first, length, queries, keys, biases, True, SPEC)
        start = count if schedule is None else start + length
    return final_check(sums, check, interval, count, SPEC)
