"""The attention kernel. FlashAttention-2 and SageAttention are one algorithm on different operand types.

A program owns BLOCK_M queries of one head. It sums exp2(score - anchor) · V over tiles of BLOCK_N keys, and divides by
the row sum. Clear tiles, those with nothing masked, go through a mainloop with a fixed anchor (`anchor.py`). The others
take the online softmax, whose anchor is the running row max.
"""

from __future__ import annotations

from typing import NamedTuple

from ..common.keys import Keys, load_keys, load_values
from ..common.softmax import (
    FP8_HEADROOM,
    Queries,
    add_weighted,
    not_finite,
    raise_anchor,
    reduce_row_sum,
    softmax_weights,
    tile_scores,
)
from ..launcher.dialect import tl, triton
from ..launcher.launch import entry_point
from ..masking.masks import LOG2_E, MaskRows, kept_finite, listed_place, load_bias, locate_mask, scheduled_tile
from ..operands.addressing import Head, block_pointers, live_keys, load_parts, locate_head
from ..operands.narrow import fp16_scale
from ..operands.quantize import locate_scales
from .amd_loop import amd_mainloop
from .anchor import Redo
from .nvidia_loop import Addends, nvidia_mainloop
from .tile_sums_loop import tile_sums_mainloop

FEWEST_CLEAR_TILES = tl.constexpr(3)  # Fewer do not repay the start of the mainloop.


class Visits(NamedTuple):
    """Tiles are visited by index: first the clear ones, then those with something masked. Hidden ones never are."""

    schedule: tl.tensor  # None: index and tile are the same
    listed_clear: tl.tensor
    end: tl.tensor
    tile_count: tl.tensor


@entry_point
def attend(
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    out: tl.tensor,
    key_descriptor: tl.tensor,
    value_descriptor: tl.tensor,
    query_scales: tl.tensor,
    key_scales: tl.tensor,
    channel_scales: tl.tensor,
    value_scales: tl.tensor,
    mask: tl.tensor,
    schedules: tl.tensor,
    live: tl.tensor,
    biases: tl.tensor,
    overflow: tl.tensor,
    lse: tl.tensor,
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
    interval: tl.int32,
    softmax_scale: tl.float32,
    watched: tl.int32,
    first_program: tl.int32,
    SPEC: tl.constexpr,
) -> None:
    """Query i sees keys up to i + lookahead: 0 is causal, and `key_count` is not. `out` is B,N,H,D."""
    program = first_program + tl.program_id(0)
    blocks = tl.cdiv(query_count, SPEC.block_m)
    plane = program // blocks
    batch = plane // heads
    head = plane % heads
    key_head = head // group
    key_plane = (plane // group).to(tl.int64)
    first_query = program % blocks * SPEC.block_m
    rows = first_query + tl.arange(0, SPEC.block_m)
    tile_count = tl.cdiv(key_count, SPEC.block_n)
    k_head = locate_head(key, key_b, key_h, key_n, batch, key_head)
    v_head = locate_head(value, value_b, value_h, value_n, batch, key_head)

    q_head = locate_head(query, query_b, query_h, query_n, batch, head)
    q = load_parts(q_head, first_query, rows < query_count, SPEC.block_m, SPEC.k_size, SPEC.k_main, SPEC.k_tail)
    row_scale = tl.full([SPEC.block_m], LOG2_E, tl.float32) * softmax_scale
    scales = None
    if SPEC.int8_scores:
        row_scale *= load_query_scales(query_scales + plane.to(tl.int64) * query_count, first_query, query_count, SPEC)
        scales = locate_scales(key_scales, key_plane, tile_count, SPEC.block_n)
    elif key_scales is not None:  # K was narrowed to fp16, and Q follows here
        q, row_scale = narrow_queries(q, row_scale, key_scales + key_plane * (2 * SPEC.k_size))
    queries = Queries(q, row_scale)
    v_scales = None if value_scales is None else locate_scales(value_scales, key_plane, tile_count, SPEC.block_n)
    keys = Keys(k_head, v_head, scales, key_descriptor, value_descriptor, batch, key_head, v_scales)

    schedule = None
    if schedules is None:
        listed_clear = tl.minimum(key_count, first_query + 1 + lookahead) // SPEC.block_n
        end = tl.cdiv(tl.minimum(key_count, first_query + SPEC.block_m + lookahead), SPEC.block_n)
        mainloop_tiles = listed_clear
    else:
        schedule = schedules + batch.to(tl.int64) * schedule_b + head.to(tl.int64) * schedule_h
        schedule += (program % blocks).to(tl.int64) * schedule_m
        listed_clear = tl.load(schedule)
        end = listed_clear + tl.load(schedule + 1)
        mainloop_tiles = tl.where(lookahead > 0, listed_clear, 0)
    if live is not None:
        live += batch.to(tl.int64) * live_b + key_head.to(tl.int64) * live_h
    mainloop_tiles = tl.where(mainloop_tiles < FEWEST_CLEAR_TILES, 0, mainloop_tiles)
    visits = Visits(schedule, listed_clear, end, tile_count)

    mask_place = (mask, mask_b, mask_h, mask_m, mask_n, batch, head, first_query, query_count)
    addends, biased = Addends(None, None), None
    if biases is not None:
        biases += (batch.to(tl.int64) * schedule_b + head.to(tl.int64) * schedule_h) * SPEC.block_n
        addends, biased = Addends(biases, None), tl.load(biases) != 0
    elif schedule is not None and SPEC.pair_stages:
        addends = Addends(None, locate_mask(*mask_place, SPEC.mask_rows, SPEC.mask_aligned))
        biased = tl.load(schedule + 2 + tile_count) != 0
    if SPEC.tile_sums and biased is None:
        sums, redo = tile_sums_mainloop(queries, keys, schedule, mainloop_tiles, SPEC)
    elif SPEC.tile_sums and SPEC.scarce_registers:  # A second mainloop, for biases, would spill.
        sums, redo = tile_sums_mainloop(queries, keys, schedule, tl.where(biased, 0, mainloop_tiles), SPEC)
    elif SPEC.checks_between_loops:
        sums, redo = amd_mainloop(queries, keys, schedule, mainloop_tiles, first_query, interval, biases, SPEC)
    elif biased is None or biased:  # Compiled twice, so that a mask that only hides keys is spared the biases.
        sums, redo = nvidia_mainloop(queries, keys, schedule, mainloop_tiles, first_query, interval, addends, SPEC)
    elif SPEC.tile_sums:
        sums, redo = tile_sums_mainloop(queries, keys, schedule, mainloop_tiles, SPEC)
    else:
        sums, redo = nvidia_mainloop(
            queries, keys, schedule, mainloop_tiles, first_query, interval, Addends(None, None), SPEC
        )
    mask_rows = None if mask is None else locate_mask(*mask_place, SPEC.mask_rows, SPEC.mask_aligned)
    last_keys = tl.minimum(rows + lookahead, key_count - 1)
    sums = add_other_tiles(sums, redo, queries, keys, visits, mask_rows, live, last_keys, key_count, SPEC)
    acc, row_sum, anchor = sums
    if lse is not None:
        store_lse(
            lse + plane.to(tl.int64) * query_count + rows, rows < query_count, row_sum, anchor, softmax_scale, SPEC
        )

    if channel_scales is not None:
        channel_scales += key_plane * (2 * SPEC.v_size)
    out_head = Head(out + (batch.to(tl.int64) * query_count * heads + head) * SPEC.v_size, heads * SPEC.v_size)
    spoiled = store_output(out_head, first_query, rows < query_count, acc, row_sum, channel_scales, SPEC)
    tl.store(overflow + rows * 0, 1, mask=(spoiled != 0) & (rows < query_count) & (watched != 0))


@triton.jit
def load_query_scales(
    scales: tl.tensor, first_query: tl.tensor, query_count: tl.tensor, SPEC: tl.constexpr
) -> tl.tensor:
    HEIGHT: tl.constexpr = SPEC.block_m // 2 if SPEC.halved_scale_loads else SPEC.block_m
    rows = first_query + tl.arange(0, HEIGHT)
    loaded = tl.load(scales + rows, rows < query_count, 0.0)
    if SPEC.halved_scale_loads:
        rest = tl.load(scales + HEIGHT + rows, HEIGHT + rows < query_count, 0.0)
        loaded = tl.join(loaded, rest).T.reshape(SPEC.block_m)
    return loaded


@triton.jit
def narrow_queries(q: tl.tuple, row_scale: tl.tensor, k_scale: tl.tensor) -> tl.tuple:
    """Q in fp16, and the rows' scale with what Q and K were divided by."""
    peak = tl.max(tl.abs(q[0].to(tl.float32)), 1)
    for part in tl.static_range(1, len(q)):
        peak = tl.maximum(peak, tl.max(tl.abs(q[part].to(tl.float32)), 1))
    q_scale = fp16_scale(peak)
    row_scale *= q_scale * tl.load(k_scale)
    narrowed: tl.tuple = ()
    for part in tl.static_range(len(q)):
        narrowed += ((q[part].to(tl.float32) / q_scale[:, None]).to(tl.float16),)
    return narrowed, row_scale


@triton.jit
def add_other_tiles(
    sums: tl.tuple,
    redo: Redo,
    queries: Queries,
    keys: Keys,
    visits: Visits,
    mask_rows: MaskRows,
    live: tl.tensor,
    last_keys: tl.tensor,
    key_count: tl.tensor,
    SPEC: tl.constexpr,
) -> tl.tuple:
    """The online softmax, with masking, over what is to be redone and all later visits."""
    acc, row_sum, anchor = sums
    first = redo.done - (redo.end - redo.start)
    # Whatever is hoisted out of this loop takes registers from the mainloop.
    for index in tl.range(first, visits.end, num_stages=1, disable_licm=True):
        tile = scheduled_tile(None, index)
        is_redone = tile < redo.done
        tile = tl.where(is_redone, tile - redo.done + redo.end, tile)
        if visits.schedule is not None:
            tile = scheduled_tile(visits.schedule, listed_place(tile, visits.listed_clear, visits.tile_count))
        columns = tile * SPEC.block_n + tl.arange(0, SPEC.block_n)
        wanted = live_keys(live, columns, key_count)  # Dead keys load as zeros: a weight of 0 would not cancel a NaN.
        if mask_rows is not None and SPEC.scarce_registers:  # Loaded later, it would impose its layout on the softmax.
            bias = load_bias(mask_rows, columns, key_count, SPEC.mask_aligned)
        k = load_keys(keys.k_head, tile, wanted, SPEC)
        if not SPEC.scarce_registers:
            # V must not reuse K's shared memory: CUDA 12.8's ptxas can then leave V's address register unset.
            v = load_values(keys.v_head, tile, wanted, SPEC)
        scores = tile_scores(queries, k, keys.scales, tile, SPEC)
        seen = columns[None, :] <= tl.where(redo.rows | (is_redone == 0), last_keys, -1)[:, None]
        if mask_rows is not None:
            if not SPEC.scarce_registers:
                bias = load_bias(mask_rows, columns, key_count, SPEC.mask_aligned)
            seen &= bias != float("-inf")
            if not mask_rows.corner.dtype.element_ty.is_int():
                scores += kept_finite(bias) * LOG2_E
        scores = tl.where(seen, scores, float("-inf"))
        anchor, rescale = raise_anchor(anchor, tl.max(scores, 1))
        exponents = scores - anchor[:, None]
        if SPEC.lifted_weights:
            exponents += FP8_HEADROOM
        if SPEC.scarce_registers:
            v = load_values(keys.v_head, tile, wanted, SPEC)
        weights, row_sum = softmax_weights(row_sum, rescale, exponents, SPEC)
        acc = add_weighted(acc, rescale, weights, v, keys, tile, SPEC)
    return acc, reduce_row_sum(row_sum), anchor


@triton.jit
def store_lse(
    places: tl.tensor,
    exists: tl.tensor,
    row_sum: tl.tensor,
    anchor: tl.tensor,
    softmax_scale: tl.tensor,
    SPEC: tl.constexpr,
) -> None:
    """Each row's log-sum-exp, in natural units. A row with no key has a sum of 0, and so gets -inf."""
    bits = anchor + tl.log2(row_sum)
    if SPEC.lifted_weights:
        bits -= FP8_HEADROOM
    lse = bits / LOG2_E
    if SPEC.int8_scores:  # K lost its mean, and quantising left Q · mean here.
        lse += tl.load(places, exists, 0.0) * softmax_scale
        tl.debug_barrier()  # Several warps may hold a row, and all must read before one writes.
    tl.store(places, lse, mask=exists)


@triton.jit
def store_output(
    out: Head,
    first_query: tl.tensor,
    exists: tl.tensor,
    acc: tl.tuple,
    row_sum: tl.tensor,
    channel_scales: tl.tensor,
    SPEC: tl.constexpr,
) -> tl.tensor:
    """`channel_scales` undo V's narrowing. Returns per row NaN if what was stored is not finite, else 0."""
    OUT: tl.constexpr = out.start.dtype.element_ty
    unseeing = row_sum == 0
    share = 1.0 / tl.where(unseeing, 1.0, row_sum)
    spoiled = tl.zeros([SPEC.block_m], tl.float32)
    for part in tl.static_range(len(acc)):
        channels = part * SPEC.v_main + tl.arange(0, acc[part].shape[1])
        in_head = channels < SPEC.v_size
        result = acc[part] * share[:, None]
        if channel_scales is not None:
            result *= tl.load(channel_scales + channels, in_head, 0.0)[None, :]
            if SPEC.centred_values:
                result += tl.where(
                    unseeing[:, None], 0.0, tl.load(channel_scales + channels + SPEC.v_size, in_head, 0.0)[None, :]
                )
        spoiled += not_finite(result.to(OUT).to(tl.float32) if OUT.is_fp16() else result)
        pointers = block_pointers(out, first_query, SPEC.block_m, part * SPEC.v_main, acc[part].shape[1])
        tl.store(pointers, result.to(OUT), mask=exists[:, None] & in_head[None, :])
    return spoiled
