"""The hot loop, over the tiles of keys in which nothing is masked.

Measured on an H200, none of these is faster: warp specialisation, exp2 as a polynomial, row sums on the tensor cores.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from .addressing import Head, load_block, load_parts
from .dialect import tl, triton
from .masks import run_length, scheduled_tile, tile_biases
from .softmax import (
    FP8_HEADROOM,
    Queries,
    accumulate,
    empty_sums,
    not_finite,
    over_rows,
    raise_anchor,
    row_totals,
    tile_products,
    tile_step,
    weigh,
)


class Keys(NamedTuple):
    """Where one head's keys and values are."""

    k_head: Head
    v_head: Head
    steps: Any  # Steps or OwnSteps; None unless K is INT8
    k_descriptor: tl.tensor = None  # None, or a faster way to whole tiles, by `batch` and `head`
    v_descriptor: tl.tensor = None
    batch: tl.tensor = None
    head: tl.tensor = None
    biases: tl.tensor = None  # None, or what a mask adds to each key's scores


@triton.jit
def load_keys(head: Head, tile: tl.tensor, wanted: tl.tensor, FORM: tl.constexpr) -> tl.tuple:
    """A tile of K, transposed."""
    return load_parts(head, tile * FORM.block_n, wanted, FORM.block_n, FORM.k_size, FORM.k_main, FORM.k_tail, True)


@triton.jit
def load_values(head: Head, tile: tl.tensor, wanted: tl.tensor, FORM: tl.constexpr) -> tl.tuple:
    KEYS: tl.constexpr = FORM.block_n
    first_key = tile * KEYS
    if FORM.v_tiled:  # stored transposed, with dead keys already zero
        columns = Head(head.start + first_key.to(tl.int64) * FORM.v_size, KEYS)
        top = tl.zeros([], tl.int32)
        in_head = tl.arange(0, FORM.v_main) < FORM.v_size
        v: tl.tuple = (load_block(columns, top, in_head, FORM.v_main, 0, KEYS, KEYS, FLIP=True),)
        if FORM.v_tail:
            in_tail = FORM.v_main + tl.arange(0, FORM.v_tail) < FORM.v_size
            v += (load_block(columns, top + FORM.v_main, in_tail, FORM.v_tail, 0, KEYS, KEYS, FLIP=True),)
    else:
        v = load_parts(head, first_key, wanted, KEYS, FORM.v_size, FORM.v_main, FORM.v_tail)
    return v


@triton.jit
def load_clear_keys(keys: Keys, tile: tl.tensor, FORM: tl.constexpr) -> tl.tuple:
    if keys.k_descriptor is None:
        k = load_keys(keys.k_head, tile, None, FORM)
    else:
        block = keys.k_descriptor.load([keys.batch, keys.head, tile * FORM.block_n, 0])
        k = (block.reshape(FORM.block_n, FORM.k_main).T,)
    return k


@triton.jit
def load_clear_values(keys: Keys, tile: tl.tensor, FORM: tl.constexpr) -> tl.tuple:
    if keys.v_descriptor is None:
        v = load_values(keys.v_head, tile, None, FORM)
    elif FORM.v_tiled:
        block = keys.v_descriptor.load([keys.batch, keys.head, tile * FORM.v_size, 0])
        v = (block.reshape(FORM.v_main, FORM.block_n).T,)
    else:
        block = keys.v_descriptor.load([keys.batch, keys.head, tile * FORM.block_n, 0])
        v = (block.reshape(FORM.block_n, FORM.v_main),)
    return v


@triton.jit
def sweep_run(
    sums: tl.tuple,
    first_tile: tl.tensor,
    end_tile: tl.tensor,
    queries: Queries,
    keys: Keys,
    ONLINE: tl.constexpr,
    FORM: tl.constexpr,
    BIASED: tl.constexpr = False,
) -> tl.tuple:
    """Add neighbouring tiles to the sums. Only ONLINE moves the anchor."""
    VALUES: tl.constexpr = keys.v_head.start.dtype.element_ty
    # Each tile's weights are multiplied a turn late, so that the product runs beside the next tile's exp2.
    LAGGED: tl.constexpr = FORM.lagged and not ONLINE
    acc, total, anchor = sums
    # Each step is loaded a tile early. Triton would otherwise stage it in shared memory, behind a barrier.
    next_step = tile_step(keys.steps, first_tile)
    EARLY_BIAS: tl.constexpr = BIASED and not FORM.scarce_registers  # So are biases, where there is room.
    if EARLY_BIAS:
        next_bias = tile_biases(keys.biases, first_tile, FORM.block_n)
    if LAGGED:
        weights = tl.zeros([FORM.block_m, FORM.block_n], tl.float32)
    for index in range(first_tile, end_tile):
        tile = tl.cast(index, tl.int32)
        step = next_step
        next_step = tile_step(keys.steps, tl.minimum(tile + 1, end_tile - 1))
        raw, origin, factor = tile_products(queries, load_clear_keys(keys, tile, FORM), keys.steps, tile, step, FORM)
        decay = None
        if BIASED:
            if EARLY_BIAS:
                bias = next_bias
                next_bias = tile_biases(keys.biases, tl.minimum(tile + 1, end_tile - 1), FORM.block_n)
            else:
                bias = tile_biases(keys.biases, tile, FORM.block_n)
            if ONLINE:
                anchor, decay = raise_anchor(anchor, tl.max((raw - origin) * factor[:, None] + bias, 1))
        elif ONLINE:
            peak = tl.max(raw, 1)
            anchor, decay = raise_anchor(anchor, (peak - origin) * factor)
        shift = anchor
        if keys.steps is not None:
            shift += origin * factor
        if VALUES.is_fp8():
            shift -= FP8_HEADROOM
        if LAGGED:
            tile = tl.maximum(tile - 1, first_tile)
        v = load_clear_values(keys, tile, FORM)
        if LAGGED:
            acc = accumulate(acc, None, weights, v, VALUES, FORM)
        exponents = raw * factor[:, None] - shift[:, None]
        if BIASED:
            exponents += bias
        weights, total = weigh(total, decay, exponents, VALUES, FORM)
        if not LAGGED:
            acc = accumulate(acc, decay, weights, v, VALUES, FORM)
    if LAGGED:
        v = load_clear_values(keys, tl.maximum(end_tile - 1, first_tile), FORM)
        acc = accumulate(acc, None, weights, v, VALUES, FORM)
    return acc, total, anchor


@triton.jit
def sweep_clear_tiles(
    queries: Queries,
    keys: Keys,
    schedule: tl.tensor,
    anchor: tl.tensor,
    count: tl.tensor,
    ONLINE: tl.constexpr,
    FORM: tl.constexpr,
) -> tl.tuple:
    """Returns the sums, and how many tiles they hold: `count`, or 0 after an overflow."""
    acc, total, _ = empty_sums(FORM)
    sums = (acc, total, anchor)
    start = tl.zeros([], tl.int32)
    if schedule is None:
        sums = sweep_run(sums, start, count, queries, keys, ONLINE, FORM)
    else:
        # Run by run, since looking up each tile would halve the loads that are in flight.
        while start < count:
            first = scheduled_tile(schedule, start)
            length = run_length(schedule, start, count)
            if keys.biases is None:
                sums = sweep_run(sums, first, first + length, queries, keys, ONLINE, FORM)
            elif not FORM.twin_loops or (keys.v_head.start.dtype.element_ty.is_fp16() and not ONLINE):
                sums = sweep_run(sums, first, first + length, queries, keys, ONLINE, FORM, ONLINE)
            else:  # One of the two loops is empty: mere padding is spared the biases.
                middle = tl.where(tl.load(keys.biases) == 0, first + length, first)
                sums = sweep_run(sums, first, middle, queries, keys, ONLINE, FORM)
                sums = sweep_run(sums, middle, first + length, queries, keys, ONLINE, FORM, True)
            start += length
    acc, total, anchor = sums

    # The anchor's own key weighs 1, unless scores are so large that the fused rounding above lost it.
    witness = row_totals(total) + not_finite(acc[0])
    if over_rows(((witness > 0.25) & (witness < 1e30)).to(tl.int32), tl.min, FORM) == 0:
        acc, total, anchor = empty_sums(FORM)
        count = 0
    return (acc, total, anchor), count
