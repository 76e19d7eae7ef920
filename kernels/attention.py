"""The attention kernel. FlashAttention-2 and SageAttention are one algorithm on different operand types.

A program owns BLOCK_M queries of one head. It sums exp2(score - anchor) · V over tiles of BLOCK_N keys, and
divides by the summed weights. Any anchor gives the same quotient while nothing overflows. So clear tiles, those
with nothing masked, use one anchor fixed by a probe: no running maximum, and no rescaling. The other tiles take
the online softmax, and so do all of them if the fixed anchor did overflow.
"""

from __future__ import annotations

import triton.language as tl
from triton.language.target_info import is_hip

from .addressing import block_pointers, live_keys, load_parts, locate_head
from .launch import entry_point
from .masks import load_bias, locate_mask, scheduled_tile
from .narrow import fp16_step
from .quantize import locate_steps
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
from .sweep import FP8_HEADROOM, load_values, sweep_clear_tiles

LOG2_E = tl.constexpr(1.4426950408889634)
LOWEST_BIAS = tl.constexpr(-2e38)  # still finite when multiplied by log2(e), which finfo.min is not
# fp16 weights overflow 16 bits above the anchor. Where probed scores span more than this, a fixed one is not tried.
FP16_CALM_SPREAD = tl.constexpr(24.0)
FEWEST_CLEAR_TILES = tl.constexpr(3)  # Fewer do not repay the probe.


@entry_point
def attend(
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    out: tl.tensor,
    key_descriptor: tl.tensor,
    value_descriptor: tl.tensor,
    query_steps: tl.tensor,
    key_steps: tl.tensor,
    value_scales: tl.tensor,
    mask: tl.tensor,
    schedules: tl.tensor,
    live: tl.tensor,
    overflow: tl.tensor,
    query_b: tl.int64,
    query_h: tl.int64,
    query_n: tl.int32,
    key_b: tl.int64,
    key_h: tl.int64,
    key_n: tl.int32,
    value_b: tl.int64,
    value_h: tl.int64,
    value_n: tl.int32,
    mask_b: tl.int64,
    mask_h: tl.int64,
    mask_m: tl.int32,
    mask_n: tl.int32,
    schedule_b: tl.int64,
    schedule_h: tl.int64,
    schedule_m: tl.int32,
    live_b: tl.int64,
    live_h: tl.int64,
    heads: tl.int32,
    group: tl.int32,
    query_count: tl.int32,
    key_count: tl.int32,
    lookahead: tl.int32,
    scale: tl.float32,
    watched: tl.int32,
    first_program: tl.int32,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    K_SIZE: tl.constexpr,
    K_MAIN: tl.constexpr,
    K_TAIL: tl.constexpr,
    V_SIZE: tl.constexpr,
    V_MAIN: tl.constexpr,
    V_TAIL: tl.constexpr,
    V_TILED: tl.constexpr,
    MASK_ROWS: tl.constexpr,
    MASK_ALIGNED: tl.constexpr,
    REORDER: tl.constexpr,
    LAGGED: tl.constexpr,
) -> None:
    """Query i sees keys up to i + lookahead: 0 is causal, and `key_count` is not. `out` is B,N,H,D."""
    FP8: tl.constexpr = value.dtype.element_ty.is_fp8()
    FP16: tl.constexpr = value.dtype.element_ty == tl.float16
    program = first_program + tl.program_id(0)
    blocks = tl.cdiv(query_count, BLOCK_M)
    plane = program // blocks
    batch = plane // heads
    head = plane % heads
    key_head = head // group
    key_plane = (plane // group).to(tl.int64)
    first_query = program % blocks * BLOCK_M
    queries = first_query + tl.arange(0, BLOCK_M)
    tile_count = tl.cdiv(key_count, BLOCK_N)
    k_head = locate_head(key, key_b, key_h, key_n, batch, key_head)
    v_head = locate_head(value, value_b, value_h, value_n, batch, key_head)

    q_head = locate_head(query, query_b, query_h, query_n, batch, head)
    q = load_parts(q_head, first_query, queries < query_count, BLOCK_M, K_SIZE, K_MAIN, K_TAIL)
    row_scale = tl.full([BLOCK_M], LOG2_E, tl.float32) * scale
    steps = None
    if query_steps is not None:  # INT8
        row_scale *= tl.load(query_steps + plane.to(tl.int64) * query_count + queries, queries < query_count, 0.0)
        steps = locate_steps(key_steps, key_plane, tile_count, BLOCK_N)
    elif key_steps is not None:  # K was narrowed to fp16, and Q follows here
        peak = tl.max(tl.abs(q[0].to(tl.float32)), 1)
        if K_TAIL:
            peak = tl.maximum(peak, tl.max(tl.abs(q[1].to(tl.float32)), 1))
        step = fp16_step(peak)
        row_scale *= step * tl.load(key_steps + key_plane * (2 * K_SIZE))
        narrowed: tl.tuple = ((q[0].to(tl.float32) / step[:, None]).to(tl.float16),)
        if K_TAIL:
            narrowed = (narrowed[0], (q[1].to(tl.float32) / step[:, None]).to(tl.float16))
        q = narrowed

    # Tiles are visited by index: first the clear ones, then those with something masked. Hidden ones never are.
    schedule = None
    if mask is None:
        listed_clear = tl.minimum(key_count, first_query + 1 + lookahead) // BLOCK_N
        visit_count = tl.cdiv(tl.minimum(key_count, first_query + BLOCK_M + lookahead), BLOCK_N)
        clear_count = listed_clear
    else:
        schedule = schedules + batch.to(tl.int64) * schedule_b + head.to(tl.int64) * schedule_h
        schedule += (program % blocks).to(tl.int64) * schedule_m
        listed_clear = tl.load(schedule)
        visit_count = listed_clear + tl.load(schedule + 1)
        clear_count = tl.where(lookahead > 0, listed_clear, 0)
        live += batch.to(tl.int64) * live_b + key_head.to(tl.int64) * live_h
    clear_count = tl.where(clear_count < FEWEST_CLEAR_TILES, 0, clear_count)

    acc, total, anchor = empty_sums(BLOCK_M, BLOCK_N, V_MAIN, V_TAIL)
    sources = (k_head, v_head, batch, key_head)
    done = 0
    if not FP8:  # noqa: SIM102 (decided at compile time). FP8 has no range to spare.
        if clear_count > 0:
            # Scores peak on the queries' own keys and on the first ones. bf16 has range enough to look only once,
            # but without a loop here AMD's compiler holds Q twice.
            PROBES: tl.constexpr = 1 + (BLOCK_M + BLOCK_N - 1) // BLOCK_N if FP16 else 1 + is_hip()
            lowest = -anchor
            # It also spills if it can unroll this loop, or cannot tell that it runs at least once.
            probes = tl.maximum(tl.minimum(PROBES, tile_count), 1) if is_hip() else PROBES
            for probe in tl.range(0, probes, num_stages=1, disable_licm=is_hip()):
                place = tl.minimum(first_query // BLOCK_N + probe - 1, clear_count - 1)
                tile = scheduled_tile(schedule, tl.where(probe == 0, 0, place))
                k = load_parts(k_head, tile * BLOCK_N, None, BLOCK_N, K_SIZE, K_MAIN, K_TAIL, FLIP=True)
                raw, origin, factor = tile_products(q, k, row_scale, steps, tile, tile_step(steps, tile))
                anchor = tl.maximum(anchor, (tl.max(raw, 1) - origin) * factor)
                lowest = tl.minimum(lowest, (tl.min(raw, 1) - origin) * factor)
            hopeful = clear_count
            if FP16:
                hopeful = tl.where(over_rows(anchor - lowest, tl.max) < FP16_CALM_SPREAD, clear_count, 0)
            acc, total, anchor, done = sweep_clear_tiles(
                q, row_scale, steps, sources, key_descriptor, value_descriptor, schedule, anchor, hopeful, False,
                BLOCK_N, K_SIZE, K_MAIN, K_TAIL, V_SIZE, V_MAIN, V_TAIL, V_TILED, REORDER, LAGGED,
            )  # fmt: skip
    if FP8 or FP16:  # noqa: SIM102
        if done < clear_count:
            acc, total, anchor, done = sweep_clear_tiles(
                q, row_scale, steps, sources, key_descriptor, value_descriptor, schedule, anchor, clear_count, True,
                BLOCK_N, K_SIZE, K_MAIN, K_TAIL, V_SIZE, V_MAIN, V_TAIL, V_TILED, REORDER, False,
            )  # fmt: skip

    if mask is not None:
        mask_rows = locate_mask(
            mask, mask_b, mask_h, mask_m, mask_n, batch, head, first_query, query_count, MASK_ROWS, MASK_ALIGNED
        )
    last_keys = tl.minimum(queries + lookahead, key_count - 1)
    # On a Radeon, what the compiler hoists out of this loop and the probe's would crowd the hot loop's registers.
    for index in tl.range(done, visit_count, num_stages=1, disable_licm=is_hip()):
        tile = scheduled_tile(None, index)
        if mask is not None:
            tile = scheduled_tile(schedule, tl.where(tile < listed_clear, tile, tile_count - 1 + listed_clear - tile))
        keys = tile * BLOCK_N + tl.arange(0, BLOCK_N)
        # Dead keys load as zeros, since a weight of 0 would not cancel a NaN.
        wanted = live_keys(live, keys, key_count)
        if mask is not None and is_hip():  # Loaded after the product, it would impose its layout on the softmax.
            bias = load_bias(mask_rows, keys, key_count, MASK_ALIGNED)
        k = load_parts(k_head, tile * BLOCK_N, wanted, BLOCK_N, K_SIZE, K_MAIN, K_TAIL, FLIP=True)
        if not is_hip():
            # V must not reuse K's shared memory: CUDA 12.8's ptxas can then leave V's address register unset.
            v = load_values(v_head, tile * BLOCK_N, wanted, BLOCK_N, V_SIZE, V_MAIN, V_TAIL, V_TILED)
        raw, origin, factor = tile_products(q, k, row_scale, steps, tile, tile_step(steps, tile))
        scores = (raw - origin) * factor[:, None]
        seen = keys[None, :] <= last_keys[:, None]
        if mask is not None:
            if not is_hip():
                bias = load_bias(mask_rows, keys, key_count, MASK_ALIGNED)
            seen &= bias != float("-inf")
            if not mask.dtype.element_ty.is_int():
                scores += tl.where(bias < LOWEST_BIAS, LOWEST_BIAS, bias) * LOG2_E
        scores = tl.where(seen, scores, float("-inf"))
        anchor, shrink = raise_anchor(anchor, tl.max(scores, 1))
        exponents = scores - anchor[:, None]
        if FP8:
            exponents += FP8_HEADROOM
        if is_hip():  # which has no registers to hold V any earlier
            v = load_values(v_head, tile * BLOCK_N, wanted, BLOCK_N, V_SIZE, V_MAIN, V_TAIL, V_TILED)
        weights, total = weigh(total, shrink, exponents, v[0].dtype)
        acc = accumulate(acc, shrink, weights, v, REORDER)

    total = row_totals(total)
    unseeing = total == 0
    share = 1.0 / tl.where(unseeing, 1.0, total)
    out_head = (out + (batch.to(tl.int64) * query_count * heads + head) * V_SIZE, heads * V_SIZE)
    spoiled = tl.zeros([BLOCK_M], tl.float32)
    for part in tl.static_range(len(acc)):
        channels = part * V_MAIN + tl.arange(0, acc[part].shape[1])
        result = acc[part] * share[:, None]
        if value_scales is not None:
            scales = value_scales + key_plane * (2 * V_SIZE) + channels
            result *= tl.load(scales, channels < V_SIZE, 0.0)[None, :]
            if FP8:
                result += tl.where(unseeing[:, None], 0.0, tl.load(scales + V_SIZE, channels < V_SIZE, 0.0)[None, :])
        if out.dtype.element_ty == tl.float16:
            spoiled += not_finite(result.to(tl.float16).to(tl.float32))
        else:
            spoiled += not_finite(result)
        pointers = block_pointers(out_head, first_query, BLOCK_M, part * V_MAIN, acc[part].shape[1])
        stored = (queries < query_count)[:, None] & (channels < V_SIZE)[None, :]
        tl.store(pointers, result.to(out.dtype.element_ty), mask=stored)
    tl.store(overflow + queries * 0, 1, mask=(spoiled != 0) & (queries < query_count) & (watched != 0))
