"""The sparse kernel. A program owns one block of queries: it adds the kept key blocks, then the others' means."""

from __future__ import annotations

import torch

from ..common.keys import Keys
from ..common.softmax import Queries, empty_sums, not_finite, over_rows, reduce_row_sum
from ..common.tile_sums import add_tile, empty_tile_sums, scales_of, settled
from ..launcher.dialect import tl, triton
from ..launcher.launch import entry_point
from ..operands.quantize import locate_scales
from .grouping import BLOCK
from .packing import DEAD
from .selection import Rated, Selection
from .shares import attend_shares
from .tiles import add_biased_tile, add_clear_tile, columns_of, load_queries, locate_keys, locate_means, table_width

SHARES = tl.constexpr(8)


@entry_point
def attend_sparse(
    query_rows: tl.tensor,
    query_scales: tl.tensor,
    order: tl.tensor,
    key_rows: tl.tensor,
    key_scales: tl.tensor,
    values: tl.tensor,
    key_descriptor: tl.tensor,
    value_descriptor: tl.tensor,
    biases: tl.tensor,
    summaries: tl.tensor,
    summary_scales: tl.tensor,
    mean_values: tl.tensor,
    value_scales: tl.tensor,
    mean_scales: tl.tensor,
    channel_scales: tl.tensor,
    excess: tl.tensor,
    peaks: tl.tensor,
    kept: tl.tensor,
    schedules: tl.tensor,
    counts: tl.tensor,
    centre_outputs: tl.tensor,
    centre_masses: tl.tensor,
    out: tl.tensor,
    overflow: tl.tensor,
    order_h: tl.int64,
    out_n: tl.int32,
    group: tl.int32,
    query_count: tl.int32,
    key_blocks: tl.int32,
    first_program: tl.int32,
    SPEC: tl.constexpr,
) -> None:
    TILES: tl.constexpr = BLOCK // SPEC.block_n
    program = first_program + tl.program_id(0)
    plane = program // tl.cdiv(query_count, BLOCK)
    if tl.load(kept + plane) > key_blocks:  # An earlier launch settled this head.
        return
    key_plane = plane // group
    width = table_width(key_blocks)
    queries = Queries(*load_queries(query_rows, query_scales, program, SPEC))
    k_head, v_head, scales = locate_keys(key_rows, key_scales, values, key_plane, key_blocks, SPEC)
    if SPEC.tile_sums:
        value_scales = locate_scales(value_scales, key_plane, key_blocks * TILES, SPEC.block_n)
        mean_scales = locate_scales(mean_scales, key_plane, width // SPEC.block_n, SPEC.block_n)
    keys = Keys(k_head, v_head, scales, key_descriptor, value_descriptor, 0, key_plane, value_scales)
    schedule = schedules + program.to(tl.int64) * width
    clear_count = tl.load(counts + 2 * program)
    count = tl.load(counts + 2 * program + 1)
    has_tail = count < key_blocks

    if SPEC.tile_sums:
        sums, failed = tile_sums_mainloop(queries, keys, schedule, clear_count * TILES, SPEC)
        clear_count = tl.where(failed, 0, clear_count)
    else:
        peaks += program.to(tl.int64) * BLOCK
        was_rated = tl.load(kept + plane) < key_blocks
        sums = add_clear_blocks(queries, keys, schedule, clear_count * TILES, peaks, was_rated, SPEC)
    biases += key_plane.to(tl.int64) * key_blocks * BLOCK
    for index in tl.range(clear_count * TILES, count * TILES, num_stages=1, disable_licm=SPEC.scarce_registers):
        tile = listed_tile(schedule, tl.cast(index, tl.int32), TILES)
        sums = add_biased_tile(sums, queries, keys, tile, tl.load(biases + columns_of(tile, SPEC))[None, :], SPEC)

    _, exact_row_sum, exact_anchor = sums
    exact_weight = reduce_row_sum(exact_row_sum)
    k_head, v_head, scales = locate_means(summaries, summary_scales, mean_values, key_plane, width, SPEC)
    means = Keys(k_head, v_head, scales, None, None, None, None, mean_scales)
    excess += program.to(tl.int64) * width
    for index in tl.range(0, tl.where(has_tail, width // SPEC.block_n, 0), disable_licm=SPEC.scarce_registers):
        tile = tl.cast(index, tl.int32)
        sums = add_biased_tile(sums, queries, means, tile, tl.load(excess + columns_of(tile, SPEC))[None, :], SPEC)
    acc, row_sum, anchor = sums
    row_sum = reduce_row_sum(row_sum)
    tail_weight = row_sum - exact_weight * tl.exp2(exact_anchor - anchor)
    acc = correct_tail(acc, tail_weight, centre_outputs, centre_masses, program, has_tail, SPEC)

    share = 1.0 / row_sum
    places = program % tl.cdiv(query_count, BLOCK) * BLOCK + tl.arange(0, BLOCK)
    exists = places < query_count
    tokens = tl.load(order + plane * order_h + places, mask=exists, other=0)
    out += plane * SPEC.v_size
    spoiled = tl.zeros([BLOCK], tl.float32)
    for part in tl.static_range(len(acc)):
        channels = part * SPEC.v_main + tl.arange(0, acc[part].shape[1])
        in_head = channels < SPEC.v_size
        result = acc[part] * share[:, None]
        if channel_scales is not None:
            scale_pointers = channel_scales + key_plane * (2 * SPEC.v_size) + channels
            result *= tl.load(scale_pointers, in_head, 0.0)[None, :]
            if SPEC.centred_values:
                result += tl.load(scale_pointers + SPEC.v_size, in_head, 0.0)[None, :]
        result = result.to(out.dtype.element_ty)
        spoiled += not_finite(result.to(tl.float32))
        pointers = out + tokens.to(tl.int64)[:, None] * (out_n // 8 * 8) + channels[None, :]
        tl.store(pointers, result, mask=exists[:, None] & in_head[None, :])
    tl.store(overflow + places * 0, 1, mask=(spoiled != 0) & exists)


@triton.jit
def correct_tail(
    acc: tl.tuple,
    tail_weight: tl.tensor,
    outputs: tl.tensor,
    masses: tl.tensor,
    block: tl.tensor,
    has_tail: tl.tensor,
    SPEC: tl.constexpr,
) -> tl.tuple:
    """Move the tail by what its means get wrong for the block's centre. Bias costs a clip far more than noise does."""
    shares = tl.arange(0, SHARES)
    slots = block.to(tl.int64) * SHARES + shares
    mass = tl.load(masses + slots, mask=has_tail & (shares < SHARES - 1), other=DEAD)
    weights = tl.where(shares < SHARES - 1, tl.exp2(mass - tl.max(mass, 0)), 0.0)
    weights = tl.where(shares < SHARES - 1, weights / tl.sum(weights, 0), -1.0)
    moved: tl.tuple = ()
    for part in tl.static_range(len(acc)):
        channels = (part * SPEC.v_main + tl.arange(0, acc[part].shape[1]))[None, :]
        rows = tl.load(outputs + slots[:, None] * SPEC.v_size + channels, has_tail & (channels < SPEC.v_size), 0.0)
        moved += (acc[part] + tail_weight[:, None] * tl.sum(rows * weights[:, None], 0)[None, :],)
    return moved


@triton.jit
def listed_tile(schedule: tl.tensor, index: tl.tensor, TILES: tl.constexpr) -> tl.tensor:
    return tl.load(schedule + index // TILES) * TILES + index % TILES


@triton.jit
def mainloop(
    sums: tl.tuple,
    queries: Queries,
    keys: Keys,
    schedule: tl.tensor,
    count: tl.tensor,
    ONLINE: tl.constexpr,
    SPEC: tl.constexpr,
) -> tl.tuple:
    """The mainloop."""
    TILES: tl.constexpr = BLOCK // SPEC.block_n
    # Tiles are looked up a turn early. Triton would otherwise spend one of its stages on that.
    # With tensor memory, Triton 3.9's pipeliner aborts on such a loop.
    next_tile = listed_tile(schedule, tl.zeros([], tl.int32), TILES)
    for index in range(count):
        tile = listed_tile(schedule, tl.cast(index, tl.int32), TILES) if SPEC.tensor_memory else next_tile
        next_tile = listed_tile(schedule, tl.minimum(tl.cast(index, tl.int32) + 1, count - 1), TILES)
        sums = add_clear_tile(sums, queries, keys, tile, None, ONLINE, SPEC)
    return sums


@triton.jit
def tile_sums_mainloop(
    queries: Queries, keys: Keys, schedule: tl.tensor, count: tl.tensor, SPEC: tl.constexpr
) -> tl.tuple:
    """The mainloop where each tile is summed apart. Returns as `settled` does."""
    TILES: tl.constexpr = BLOCK // SPEC.block_n
    sums = empty_tile_sums(SPEC)
    if count > 0:
        next_tile = listed_tile(schedule, tl.zeros([], tl.int32), TILES)
        next_scales = scales_of(keys, next_tile)
        for index in range(count):
            tile, scales = next_tile, next_scales
            next_tile = listed_tile(schedule, tl.minimum(tl.cast(index, tl.int32) + 1, count - 1), TILES)
            next_scales = scales_of(keys, next_tile)
            sums = add_tile(sums, queries, keys, tile, scales, None, SPEC)
    return settled(sums, SPEC)


@triton.jit
def add_clear_blocks(
    queries: Queries,
    keys: Keys,
    schedule: tl.tensor,
    count: tl.tensor,
    peaks: tl.tensor,
    was_rated: tl.tensor,
    SPEC: tl.constexpr,
) -> tl.tuple:
    """In bf16 the estimated peaks serve as a fixed anchor. Where they prove far off, the online softmax starts over."""
    acc, row_sum, anchor = empty_sums(SPEC)
    if not SPEC.value_type.is_fp16():  # noqa: SIM102 (decided at compile time)
        if was_rated:
            anchor = tl.load(peaks + tl.arange(0, BLOCK))
            acc, row_sum, anchor = mainloop((acc, row_sum, anchor), queries, keys, schedule, count, False, SPEC)
            witness = reduce_row_sum(row_sum) + not_finite(acc[0])
            if over_rows(((witness > 1e-20) & (witness < 1e25)).to(tl.int32), tl.min, SPEC) == 0:
                acc, row_sum, anchor = empty_sums(SPEC)
            else:
                count = 0
    return mainloop((acc, row_sum, anchor), queries, keys, schedule, count, True, SPEC)


def attend(
    rated: Rated,
    chosen: Selection,
    kept: torch.Tensor,
    order: torch.Tensor,
    channel_scales: torch.Tensor | None,
    out: torch.Tensor,
    overflow: torch.Tensor,
) -> None:
    """Fills the rows that `order` names of `out`, a [heads, N, D] view whose heads lie side by side."""
    queries, keys = rated.queries, rated.keys
    every_centre = torch.arange(rated.query_blocks, dtype=torch.int32, device=out.device)
    centres = attend_shares(rated, every_centre, chosen.cutoffs, kept, SHARES.value, of_centres=True)
    arguments = (
        queries.rows, queries.scales, order, keys.rows, keys.scales, keys.values, *rated.descriptors, keys.biases,
        keys.summaries, keys.summary_scales, keys.mean_values, *keys.value_scales, channel_scales,
        rated.excess, rated.peaks, kept, chosen.schedules, chosen.counts, *centres, out, overflow,
        order.stride(0), out.stride(1), rated.group, order.shape[1], rated.key_blocks,
    )  # fmt: skip
    rated.run(attend_sparse, len(order) * rated.query_blocks, keys.rows.shape[1], arguments)
