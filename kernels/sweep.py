"""The hot loop, over the tiles of keys in which nothing is masked."""

from __future__ import annotations

import triton
import triton.language as tl

from .addressing import load_block, load_parts
from .masks import run_length, scheduled_tile
from .softmax import (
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

FP8_HEADROOM = tl.constexpr(8.0)  # Weights reach 2^8 and not 1, or FP8 would flush the small ones.


@triton.jit
def load_values(
    head: tl.tuple,
    first_key: tl.tensor,
    wanted: tl.tensor,
    BLOCK_N: tl.constexpr,
    SIZE: tl.constexpr,
    MAIN: tl.constexpr,
    TAIL: tl.constexpr,
    TILED: tl.constexpr,
) -> tl.tuple:
    if TILED:  # stored transposed, with dead keys already zero
        columns = (head[0] + first_key.to(tl.int64) * SIZE, BLOCK_N)
        top = tl.zeros([], tl.int32)
        v: tl.tuple = (load_block(columns, top, tl.arange(0, MAIN) < SIZE, MAIN, 0, BLOCK_N, BLOCK_N, FLIP=True),)
        if TAIL:
            in_head = MAIN + tl.arange(0, TAIL) < SIZE
            v = (v[0], load_block(columns, top + MAIN, in_head, TAIL, 0, BLOCK_N, BLOCK_N, FLIP=True))
    else:
        v = load_parts(head, first_key, wanted, BLOCK_N, SIZE, MAIN, TAIL)
    return v


@triton.jit
def load_clear_values(
    sources: tl.tuple,
    descriptor: tl.tensor,
    tile: tl.tensor,
    BLOCK_N: tl.constexpr,
    SIZE: tl.constexpr,
    MAIN: tl.constexpr,
    TAIL: tl.constexpr,
    TILED: tl.constexpr,
) -> tl.tuple:
    _, head, batch, key_head = sources
    if descriptor is None:
        v = load_values(head, tile * BLOCK_N, None, BLOCK_N, SIZE, MAIN, TAIL, TILED)
    elif TILED:
        v = (descriptor.load([batch, key_head, tile * SIZE, 0]).reshape(MAIN, BLOCK_N).T,)
    else:
        v = (descriptor.load([batch, key_head, tile * BLOCK_N, 0]).reshape(BLOCK_N, MAIN),)
    return v


@triton.jit
def sweep_run(
    sums: tl.tuple,
    first_tile: tl.tensor,
    end_tile: tl.tensor,
    q: tl.tuple,
    row_scale: tl.tensor,
    steps: tl.tuple,
    sources: tl.tuple,
    key_descriptor: tl.tensor,
    value_descriptor: tl.tensor,
    ONLINE: tl.constexpr,
    BLOCK_N: tl.constexpr,
    K_SIZE: tl.constexpr,
    K_MAIN: tl.constexpr,
    K_TAIL: tl.constexpr,
    V_SIZE: tl.constexpr,
    V_MAIN: tl.constexpr,
    V_TAIL: tl.constexpr,
    V_TILED: tl.constexpr,
    REORDER: tl.constexpr,
    LAGGED: tl.constexpr,
) -> tl.tuple:
    """Add neighbouring tiles to (acc, total, anchor). Only ONLINE moves the anchor.

    LAGGED multiplies each tile's weights a turn late, so that the product runs beside the next tile's exp2.
    """
    k_head, v_head, batch, key_head = sources
    FP8: tl.constexpr = v_head[0].dtype.element_ty.is_fp8()
    acc, total, anchor = sums
    # Each step is loaded a tile early. Triton would otherwise stage it in shared memory, behind a barrier.
    next_step = tile_step(steps, first_tile)
    if LAGGED:
        weights = tl.zeros([anchor.shape[0], BLOCK_N], tl.float32)
    for index in range(first_tile, end_tile):
        tile = tl.cast(index, tl.int32)
        step = next_step
        next_step = tile_step(steps, tl.minimum(tile + 1, end_tile - 1))
        first_key = tile * BLOCK_N
        if key_descriptor is None:
            k = load_parts(k_head, first_key, None, BLOCK_N, K_SIZE, K_MAIN, K_TAIL, FLIP=True)
        else:
            k = (key_descriptor.load([batch, key_head, first_key, 0]).reshape(BLOCK_N, K_MAIN).T,)
        raw, origin, factor = tile_products(q, k, row_scale, steps, tile, step)
        decay = None
        if ONLINE:
            peak = tl.max(raw, 1)
            anchor, decay = raise_anchor(anchor, (peak - origin) * factor)
        shift = anchor
        if q[0].dtype == tl.int8:
            shift += origin * factor
        if FP8:
            shift -= FP8_HEADROOM
        if LAGGED:
            tile = tl.maximum(tile - 1, first_tile)
        v = load_clear_values(sources, value_descriptor, tile, BLOCK_N, V_SIZE, V_MAIN, V_TAIL, V_TILED)
        if LAGGED:
            acc = accumulate(acc, None, weights, v, REORDER)
        weights, total = weigh(total, decay, raw * factor[:, None] - shift[:, None], v[0].dtype)
        if not LAGGED:
            acc = accumulate(acc, decay, weights, v, REORDER)
    if LAGGED:
        tile = tl.maximum(end_tile - 1, first_tile)
        v = load_clear_values(sources, value_descriptor, tile, BLOCK_N, V_SIZE, V_MAIN, V_TAIL, V_TILED)
        acc = accumulate(acc, None, weights, v, REORDER)
    return acc, total, anchor


@triton.jit
def sweep_clear_tiles(
    q: tl.tuple,
    row_scale: tl.tensor,
    steps: tl.tuple,
    sources: tl.tuple,
    key_descriptor: tl.tensor,
    value_descriptor: tl.tensor,
    schedule: tl.tensor,
    anchor: tl.tensor,
    count: tl.tensor,
    ONLINE: tl.constexpr,
    BLOCK_N: tl.constexpr,
    K_SIZE: tl.constexpr,
    K_MAIN: tl.constexpr,
    K_TAIL: tl.constexpr,
    V_SIZE: tl.constexpr,
    V_MAIN: tl.constexpr,
    V_TAIL: tl.constexpr,
    V_TILED: tl.constexpr,
    REORDER: tl.constexpr,
    LAGGED: tl.constexpr,
) -> tl.tuple:
    """Returns the sums, their anchor and how many tiles they hold: `count`, or 0 after an overflow."""
    acc, total, _ = empty_sums(anchor.shape[0], BLOCK_N, V_MAIN, V_TAIL)
    sums = (acc, total, anchor)
    start = tl.zeros([], tl.int32)
    if schedule is None:
        sums = sweep_run(
            sums, start, count, q, row_scale, steps, sources, key_descriptor, value_descriptor,
            ONLINE, BLOCK_N, K_SIZE, K_MAIN, K_TAIL, V_SIZE, V_MAIN, V_TAIL, V_TILED, REORDER, LAGGED,
        )  # fmt: skip
    else:
        # Run by run, since looking up each tile would halve the loads that are in flight.
        while start < count:
            first = scheduled_tile(schedule, start)
            length = run_length(schedule, start, count)
            sums = sweep_run(
                sums, first, first + length, q, row_scale, steps, sources, key_descriptor, value_descriptor,
                ONLINE, BLOCK_N, K_SIZE, K_MAIN, K_TAIL, V_SIZE, V_MAIN, V_TAIL, V_TILED, REORDER, LAGGED,
            )  # fmt: skip
            start += length
    acc, total, anchor = sums

    # The anchor's own key weighs 1, unless scores are so large that the fused rounding above lost it.
    witness = row_totals(total) + not_finite(acc[0])
    if over_rows(((witness > 0.25) & (witness < 1e30)).to(tl.int32), tl.min) == 0:
        acc, total, anchor = empty_sums(anchor.shape[0], BLOCK_N, V_MAIN, V_TAIL)
        count = 0
    return acc, total, anchor, count
