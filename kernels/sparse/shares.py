"""Attention of a few picked rows, each with a cutoff of its own, in shares of the keys so that it fills the GPU.

The tail's correction, the measuring and the calibration are all made of it.
"""

from __future__ import annotations

from typing import NamedTuple

import torch

from ..common.keys import Keys
from ..common.softmax import Queries, empty_sums, reduce_row_sum
from ..common.tile_sums import add_tile, empty_tile_sums, scales_of, settled
from ..launcher.dialect import tl, triton
from ..launcher.launch import entry_point
from ..operands.addressing import Head
from ..operands.quantize import locate_scales
from .grouping import BLOCK
from .packing import DEAD
from .selection import Rated
from .tiles import add_biased_tile, add_clear_tile, columns_of, gather_parts, locate_keys, locate_means, table_width


class Shares(NamedTuple):
    """[heads, rows, shares, ...]. The last share is the skipped blocks by their means; the others are exact."""

    outputs: torch.Tensor
    masses: torch.Tensor  # in bits


@triton.jit
def look_up(keys: Keys, tile: tl.tensor, clear: tl.tensor, worth_rows: tl.tensor, SPEC: tl.constexpr) -> tl.tuple:
    """Whether a tile is clear, its worth to each row, and its scales where tiles are summed apart."""
    block = tile // (BLOCK // SPEC.block_n)
    return tl.load(clear + block), tl.load(worth_rows + block), scales_of(keys, tile) if SPEC.tile_sums else ()


@entry_point
def attend_share(
    query_rows: tl.tensor,
    query_scales: tl.tensor,
    picks: tl.tensor,
    cutoffs: tl.tensor,
    key_rows: tl.tensor,
    key_scales: tl.tensor,
    values: tl.tensor,
    key_descriptor: tl.tensor,
    value_descriptor: tl.tensor,
    biases: tl.tensor,
    clear: tl.tensor,
    summaries: tl.tensor,
    summary_scales: tl.tensor,
    mean_values: tl.tensor,
    value_scales: tl.tensor,
    mean_scales: tl.tensor,
    excess: tl.tensor,
    worth: tl.tensor,
    kept: tl.tensor,
    outputs: tl.tensor,
    masses: tl.tensor,
    group: tl.int32,
    stored_rows: tl.int32,
    rows_per_block: tl.int32,
    pick_count: tl.int32,
    query_blocks: tl.int32,
    key_blocks: tl.int32,
    shares: tl.int32,
    exact_where_kept: tl.int32,
    first_program: tl.int32,
    SPEC: tl.constexpr,
) -> None:
    TILES: tl.constexpr = BLOCK // SPEC.block_n
    program = first_program + tl.program_id(0)
    pick_blocks = tl.cdiv(pick_count, BLOCK)
    plane = program // pick_blocks // shares
    if tl.load(kept + plane) < key_blocks:
        share = program // pick_blocks % shares
        width = table_width(key_blocks)
        places = tl.minimum(program % pick_blocks * BLOCK + tl.arange(0, BLOCK), pick_count - 1)
        picked = tl.load(picks + places)
        start = plane.to(tl.int64) * stored_rows
        parts = gather_parts(Head(query_rows + start * SPEC.k_size, SPEC.k_size), picked, SPEC)
        queries = Queries(parts, tl.load(query_scales + start + picked))
        cutoff = tl.load(cutoffs + plane * pick_count + places)
        table = plane.to(tl.int64) * query_blocks * width
        table_rows = picked // rows_per_block * width
        sums = empty_sums(SPEC)
        if share < shares - 1:
            k_head, v_head, scales = locate_keys(key_rows, key_scales, values, plane // group, key_blocks, SPEC)
            v_scales = (
                locate_scales(value_scales, plane // group, key_blocks * TILES, SPEC.block_n)
                if SPEC.tile_sums
                else None
            )
            keys = Keys(k_head, v_head, scales, key_descriptor, value_descriptor, 0, plane // group, v_scales)
            biases += (plane // group).to(tl.int64) * key_blocks * BLOCK
            clear += (plane // group).to(tl.int64) * width
            length = tl.cdiv(key_blocks, shares - 1) * TILES
            end = tl.minimum((share + 1) * length, key_blocks * TILES)
            unclear, failed = 0, False
            clear_sums = empty_tile_sums(SPEC) if SPEC.tile_sums else sums
            # All but K and V is loaded a tile early, or Triton would stage it in shared memory.
            ahead = look_up(keys, tl.minimum(share * length, end - 1), clear, worth + table + table_rows, SPEC)
            for index in tl.range(share * length, end, disable_licm=SPEC.scarce_registers):
                tile = tl.cast(index, tl.int32)
                is_clear, worths, tile_scales = ahead
                ahead = look_up(keys, tl.minimum(tile + 1, end - 1), clear, worth + table + table_rows, SPEC)
                seen = ((worths >= cutoff) == (exact_where_kept != 0)) & (is_clear != 0)
                if SPEC.tile_sums:
                    clear_sums = add_tile(clear_sums, queries, keys, tile, tile_scales, seen, SPEC)
                else:
                    clear_sums = add_clear_tile(clear_sums, queries, keys, tile, seen, True, SPEC)
                unclear += 1 - is_clear
            if SPEC.tile_sums:
                sums, failed = settled(clear_sums, SPEC)
            else:
                sums = clear_sums
            end = tl.where((unclear > 0) | failed, end, 0)
            for index in tl.range(share * length, end, num_stages=1, disable_licm=True):
                tile = tl.cast(index, tl.int32)
                if (tl.load(clear + tile // TILES) == 0) | failed:
                    is_kept = tl.load(worth + table + tile // TILES + table_rows) >= cutoff
                    gate = tl.where(is_kept == (exact_where_kept != 0), 0.0, DEAD)
                    bias = gate[:, None] + tl.load(biases + columns_of(tile, SPEC))[None, :]
                    sums = add_biased_tile(sums, queries, keys, tile, bias, SPEC)
        else:
            k_means, v_means, k_scales = locate_means(
                summaries, summary_scales, mean_values, plane // group, width, SPEC
            )
            v_mean_scales = (
                locate_scales(mean_scales, plane // group, width // SPEC.block_n, SPEC.block_n)
                if SPEC.tile_sums
                else None
            )
            means = Keys(k_means, v_means, k_scales, None, None, None, None, v_mean_scales)
            for index in tl.range(0, width // SPEC.block_n, num_stages=1, disable_licm=True):
                tile = tl.cast(index, tl.int32)
                cells = table_rows[:, None] + columns_of(tile, SPEC)[None, :]
                bias = tl.where(tl.load(worth + table + cells) < cutoff[:, None], tl.load(excess + table + cells), DEAD)
                sums = add_biased_tile(sums, queries, means, tile, bias, SPEC)

        acc, row_sum, anchor = sums
        row_sum = tl.maximum(reduce_row_sum(row_sum), 1e-30)
        slots = (plane * pick_count + places).to(tl.int64) * shares + share
        tl.store(masses + slots, anchor + tl.log2(row_sum))
        for part in tl.static_range(len(acc)):
            channels = (part * SPEC.v_main + tl.arange(0, acc[part].shape[1]))[None, :]
            result = acc[part] * (1.0 / row_sum)[:, None]
            tl.store(outputs + slots[:, None] * SPEC.v_size + channels, result, mask=channels < SPEC.v_size)


@triton.jit
def join_shares(
    outputs: tl.tensor,
    masses: tl.tensor,
    slots: tl.tensor,
    shares: tl.tensor,
    channel_scales: tl.tensor,
    key_plane: tl.tensor,
    MOST_SHARES: tl.constexpr,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    """Some rows' whole outputs, in V's own scale."""
    numbers = tl.arange(0, MOST_SHARES)[None, :]
    cells = slots[:, None] * shares + numbers
    mass = tl.load(masses + cells, mask=numbers < shares, other=float("-inf"))
    weights = tl.exp2(mass - tl.max(mass, 1, keep_dims=True))
    weights /= tl.sum(weights, 1, keep_dims=True)
    channels = tl.arange(0, WIDTH)
    wanted = (numbers < shares)[:, :, None] & (channels < SIZE)[None, None, :]
    parts = tl.load(outputs + cells[:, :, None] * SIZE + channels[None, None, :], wanted, 0.0)
    joined = tl.sum(parts * weights[:, :, None], 1)
    if channel_scales is not None:
        scale_pointers = channel_scales + key_plane * (2 * SIZE) + channels
        joined = joined * tl.load(scale_pointers, channels < SIZE, 0.0) + tl.load(
            scale_pointers + SIZE, channels < SIZE, 0.0
        )
    return joined


def attend_shares(
    rated: Rated, picks: torch.Tensor, cutoffs: torch.Tensor, kept: torch.Tensor, shares: int, of_centres: bool
) -> Shares:
    """Picked queries attend exactly to the blocks that their cutoffs keep; picked centres to those that they skip."""
    queries, keys = rated.queries, rated.keys
    heads, count = cutoffs.shape
    rows, scales = (queries.centres, queries.centre_scales) if of_centres else (queries.rows, queries.scales)
    found = Shares(
        scales.new_empty((heads, count, shares, keys.values.shape[2])), scales.new_empty((heads, count, shares))
    )
    arguments = (
        rows, scales, picks, cutoffs, keys.rows, keys.scales, keys.values, *rated.descriptors, keys.biases, keys.clear,
        keys.summaries, keys.summary_scales, keys.mean_values, *keys.value_scales, rated.excess, rated.worth, kept,
        *found, rated.group, rows.shape[1], 1 if of_centres else BLOCK.value, count, rated.query_blocks,
        rated.key_blocks, shares, int(not of_centres),
    )  # fmt: skip
    rated.run(
        attend_share, heads * shares * triton.cdiv(count, BLOCK.value), keys.rows.shape[1] // (shares - 1), arguments
    )
    return found
