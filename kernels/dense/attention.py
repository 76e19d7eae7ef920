"""The attention kernel. FlashAttention-2 and SageAttention are one algorithm on different operand types.

A program owns BLOCK_M queries of one head. It sums exp2(score - anchor) · V over tiles of BLOCK_N keys, and
divides by the summed weights. Any anchor gives the same quotient while nothing overflows. So clear tiles, those
with nothing masked, use one anchor fixed by a probe: no running maximum, and no rescaling. The other tiles take
the online softmax, and so do the remaining clear ones once the fixed anchor has overflowed.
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
    row_totals,
    tile_scores,
    weigh,
)
from ..launcher.dialect import tl, triton
from ..launcher.launch import entry_point
from ..masking.masks import LOG2_E, MaskRows, kept_finite, listed_place, load_bias, locate_mask, scheduled_tile
from ..operands.addressing import Head, block_pointers, live_keys, load_parts, locate_head
from ..operands.narrow import fp16_step
from ..operands.quantize import locate_steps
from .amd_loop import sweep_stretches
from .anchor import Debt
from .nvidia_loop import Addends, sweep_clear_tiles
from .tile_sums_loop import sweep_tile_sums

FEWEST_CLEAR_TILES = tl.constexpr(3)  # Fewer do not repay the start of the hot loop.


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
    query_steps: tl.tensor,
    key_steps: tl.tensor,
    value_scales: tl.tensor,
    value_steps: tl.tensor,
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
    stretch: tl.int32,
    scale: tl.float32,
    watched: tl.int32,
    first_program: tl.int32,
    FORM: tl.constexpr,
) -> None:
    """Query i sees keys up to i + lookahead: 0 is causal, and `key_count` is not. `out` is B,N,H,D."""
    program = first_program + tl.program_id(0)
    blocks = tl.cdiv(query_count, FORM.block_m)
    plane = program // blocks
    batch = plane // heads
    head = plane % heads
    key_head = head // group
    key_plane = (plane // group).to(tl.int64)
    first_query = program % blocks * FORM.block_m
    rows = first_query + tl.arange(0, FORM.block_m)
    tile_count = tl.cdiv(key_count, FORM.block_n)
    k_head = locate_head(key, key_b, key_h, key_n, batch, key_head)
    v_head = locate_head(value, value_b, value_h, value_n, batch, key_head)

    q_head = locate_head(query, query_b, query_h, query_n, batch, head)
    q = load_parts(q_head, first_query, rows < query_count, FORM.block_m, FORM.k_size, FORM.k_main, FORM.k_tail)
    row_scale = tl.full([FORM.block_m], LOG2_E, tl.float32) * scale
    steps = None
    if FORM.int8_scores:
        row_scale *= load_row_steps(query_steps + plane.to(tl.int64) * query_count, first_query, query_count, FORM)
        steps = locate_steps(key_steps, key_plane, tile_count, FORM.block_n)
    elif key_steps is not None:  # K was narrowed to fp16, and Q follows here
        q, row_scale = narrow_queries(q, row_scale, key_steps + key_plane * (2 * FORM.k_size))
    queries = Queries(q, row_scale)
    own_steps = None if value_steps is None else locate_steps(value_steps, key_plane, tile_count, FORM.block_n)
    keys = Keys(k_head, v_head, steps, key_descriptor, value_descriptor, batch, key_head, own_steps)

    schedule = None
    if schedules is None:
        listed_clear = tl.minimum(key_count, first_query + 1 + lookahead) // FORM.block_n
        end = tl.cdiv(tl.minimum(key_count, first_query + FORM.block_m + lookahead), FORM.block_n)
        swept = listed_clear
    else:
        schedule = schedules + batch.to(tl.int64) * schedule_b + head.to(tl.int64) * schedule_h
        schedule += (program % blocks).to(tl.int64) * schedule_m
        listed_clear = tl.load(schedule)
        end = listed_clear + tl.load(schedule + 1)
        swept = tl.where(lookahead > 0, listed_clear, 0)
    if live is not None:
        live += batch.to(tl.int64) * live_b + key_head.to(tl.int64) * live_h
    swept = tl.where(swept < FEWEST_CLEAR_TILES, 0, swept)
    visits = Visits(schedule, listed_clear, end, tile_count)

    mask_place = (mask, mask_b, mask_h, mask_m, mask_n, batch, head, first_query, query_count)
    addends, biased = Addends(None, None), None
    if biases is not None:
        biases += (batch.to(tl.int64) * schedule_b + head.to(tl.int64) * schedule_h) * FORM.block_n
        addends, biased = Addends(biases, None), tl.load(biases) != 0
    elif schedule is not None and FORM.pair_stages:
        addends = Addends(None, locate_mask(*mask_place, FORM.mask_rows, FORM.mask_aligned))
        biased = tl.load(schedule + 2 + tile_count) != 0
    if FORM.tile_sums and biased is None:
        sums, debt = sweep_tile_sums(queries, keys, schedule, swept, FORM)
    elif FORM.tile_sums and FORM.scarce_registers:  # A second hot loop, for biases, would spill.
        sums, debt = sweep_tile_sums(queries, keys, schedule, tl.where(biased, 0, swept), FORM)
    elif FORM.looks_between_loops:
        sums, debt = sweep_stretches(queries, keys, schedule, swept, first_query, stretch, biases, FORM)
    elif biased is None or biased:  # Compiled twice, so that a mask that only hides keys is spared the biases.
        sums, debt = sweep_clear_tiles(queries, keys, schedule, swept, first_query, stretch, addends, FORM)
    elif FORM.tile_sums:
        sums, debt = sweep_tile_sums(queries, keys, schedule, swept, FORM)
    else:
        sums, debt = sweep_clear_tiles(queries, keys, schedule, swept, first_query, stretch, Addends(None, None), FORM)
    mask_rows = None if mask is None else locate_mask(*mask_place, FORM.mask_rows, FORM.mask_aligned)
    last_keys = tl.minimum(rows + lookahead, key_count - 1)
    sums = add_other_tiles(sums, debt, queries, keys, visits, mask_rows, live, last_keys, key_count, FORM)
    acc, total, anchor = sums
    if lse is not None:
        store_lse(lse + plane.to(tl.int64) * query_count + rows, rows < query_count, total, anchor, scale, FORM)

    if value_scales is not None:
        value_scales += key_plane * (2 * FORM.v_size)
    out_head = Head(out + (batch.to(tl.int64) * query_count * heads + head) * FORM.v_size, heads * FORM.v_size)
    spoiled = store_quotient(out_head, first_query, rows < query_count, acc, total, value_scales, FORM)
    tl.store(overflow + rows * 0, 1, mask=(spoiled != 0) & (rows < query_count) & (watched != 0))


@triton.jit
def load_row_steps(steps: tl.tensor, first_query: tl.tensor, query_count: tl.tensor, FORM: tl.constexpr) -> tl.tensor:
    HEIGHT: tl.constexpr = FORM.block_m // 2 if FORM.halved_steps else FORM.block_m
    rows = first_query + tl.arange(0, HEIGHT)
    loaded = tl.load(steps + rows, rows < query_count, 0.0)
    if FORM.halved_steps:
        rest = tl.load(steps + HEIGHT + rows, HEIGHT + rows < query_count, 0.0)
        loaded = tl.join(loaded, rest).T.reshape(FORM.block_m)
    return loaded


@triton.jit
def narrow_queries(q: tl.tuple, row_scale: tl.tensor, key_step: tl.tensor) -> tl.tuple:
    """Q in fp16, and the rows' scale with what Q and K were divided by."""
    peak = tl.max(tl.abs(q[0].to(tl.float32)), 1)
    for part in tl.static_range(1, len(q)):
        peak = tl.maximum(peak, tl.max(tl.abs(q[part].to(tl.float32)), 1))
    step = fp16_step(peak)
    row_scale *= step * tl.load(key_step)
    narrowed: tl.tuple = ()
    for part in tl.static_range(len(q)):
        narrowed += ((q[part].to(tl.float32) / step[:, None]).to(tl.float16),)
    return narrowed, row_scale


@triton.jit
def add_other_tiles(
    sums: tl.tuple,
    debt: Debt,
    queries: Queries,
    keys: Keys,
    visits: Visits,
    mask_rows: MaskRows,
    live: tl.tensor,
    last_keys: tl.tensor,
    key_count: tl.tensor,
    FORM: tl.constexpr,
) -> tl.tuple:
    """The online softmax, with masking, over what the sums are owed and all later visits."""
    acc, total, anchor = sums
    first = debt.done - (debt.end - debt.start)
    # Whatever is hoisted out of this loop takes registers from the hot one.
    for index in tl.range(first, visits.end, num_stages=1, disable_licm=True):
        tile = scheduled_tile(None, index)
        repays = tile < debt.done
        tile = tl.where(repays, tile - debt.done + debt.end, tile)
        if visits.schedule is not None:
            tile = scheduled_tile(visits.schedule, listed_place(tile, visits.listed_clear, visits.tile_count))
        columns = tile * FORM.block_n + tl.arange(0, FORM.block_n)
        wanted = live_keys(live, columns, key_count)  # Dead keys load as zeros: a weight of 0 would not cancel a NaN.
        if mask_rows is not None and FORM.scarce_registers:  # Loaded later, it would impose its layout on the softmax.
            bias = load_bias(mask_rows, columns, key_count, FORM.mask_aligned)
        k = load_keys(keys.k_head, tile, wanted, FORM)
        if not FORM.scarce_registers:
            # V must not reuse K's shared memory: CUDA 12.8's ptxas can then leave V's address register unset.
            v = load_values(keys.v_head, tile, wanted, FORM)
        scores = tile_scores(queries, k, keys.steps, tile, FORM)
        seen = columns[None, :] <= tl.where(debt.rows | (repays == 0), last_keys, -1)[:, None]
        if mask_rows is not None:
            if not FORM.scarce_registers:
                bias = load_bias(mask_rows, columns, key_count, FORM.mask_aligned)
            seen &= bias != float("-inf")
            if not mask_rows.corner.dtype.element_ty.is_int():
                scores += kept_finite(bias) * LOG2_E
        scores = tl.where(seen, scores, float("-inf"))
        anchor, decay = raise_anchor(anchor, tl.max(scores, 1))
        exponents = scores - anchor[:, None]
        if FORM.lifted_weights:
            exponents += FP8_HEADROOM
        if FORM.scarce_registers:
            v = load_values(keys.v_head, tile, wanted, FORM)
        weights, total = weigh(total, decay, exponents, FORM)
        acc = add_weighted(acc, decay, weights, v, keys, tile, FORM)
    return acc, row_totals(total), anchor


@triton.jit
def store_lse(
    places: tl.tensor, exists: tl.tensor, total: tl.tensor, anchor: tl.tensor, scale: tl.tensor, FORM: tl.constexpr
) -> None:
    """Each row's log-sum-exp, in natural units. A row with no key has a total of 0, and so gets -inf."""
    bits = anchor + tl.log2(total)
    if FORM.lifted_weights:
        bits -= FP8_HEADROOM
    lse = bits / LOG2_E
    if FORM.int8_scores:  # K lost its mean, and quantising left Q · mean here.
        lse += tl.load(places, exists, 0.0) * scale
        tl.debug_barrier()  # Several warps may hold a row, and all must read before one writes.
    tl.store(places, lse, mask=exists)


@triton.jit
def store_quotient(
    out: Head,
    first_query: tl.tensor,
    exists: tl.tensor,
    acc: tl.tuple,
    total: tl.tensor,
    scales: tl.tensor,
    FORM: tl.constexpr,
) -> tl.tensor:
    """`scales` undo V's narrowing. Returns per row NaN if what was stored is not finite, else 0."""
    OUT: tl.constexpr = out.start.dtype.element_ty
    unseeing = total == 0
    share = 1.0 / tl.where(unseeing, 1.0, total)
    spoiled = tl.zeros([FORM.block_m], tl.float32)
    for part in tl.static_range(len(acc)):
        channels = part * FORM.v_main + tl.arange(0, acc[part].shape[1])
        in_head = channels < FORM.v_size
        result = acc[part] * share[:, None]
        if scales is not None:
            result *= tl.load(scales + channels, in_head, 0.0)[None, :]
            if FORM.centred_values:
                result += tl.where(
                    unseeing[:, None], 0.0, tl.load(scales + channels + FORM.v_size, in_head, 0.0)[None, :]
                )
        spoiled += not_finite(result.to(OUT).to(tl.float32) if OUT.is_fp16() else result)
        pointers = block_pointers(out, first_query, FORM.block_m, part * FORM.v_main, acc[part].shape[1])
        tl.store(pointers, result.to(OUT), mask=exists[:, None] & in_head[None, :])
    return spoiled
