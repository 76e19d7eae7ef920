"""Which key blocks each block of queries attends to exactly.

A row's log-mass in a key block is estimated as its score against the block's mean, plus an excess that is exact for
the centre of the row's own block. So the estimate is right to first order.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any, NamedTuple

import torch

from ..common.keys import Keys
from ..common.softmax import ORIGIN, ORIGIN_BITS, Queries, multiply_parts
from ..common.specialization import uses_descriptors
from ..forward import describe_tiles
from ..launcher.dialect import tl, triton
from ..launcher.launch import entry_point
from ..operands.addressing import Head, load_parts
from .grouping import BLOCK, TINY
from .odd_keys import mark_needed_blocks
from .packing import DEAD, PackedKeys, PackedQueries
from .ranking import ALWAYS, index_mask_for, keep_best, lanes_for, rating_of
from .tiles import Launcher, add_mass, columns_of, load_queries, locate_keys, locate_means, scores_of, table_width

COLUMNS = tl.constexpr(16)  # key blocks that one program weighs
DECISIVE_BITS = tl.constexpr(4.0)  # A key this far above a row's heaviest block decides that row.
NEEDED_BITS = tl.constexpr(2.0)  # A row needs a key that weighs a quarter as much as all its others.


class Rated(NamedTuple):
    """Some heads' operands, and two tables of [heads, query blocks, key blocks padded]."""

    queries: PackedQueries
    keys: PackedKeys
    descriptors: tuple[Any, ...]  # of K and V
    run: Launcher
    excess: torch.Tensor
    worth: torch.Tensor  # integers that order as the blocks' worth, distinct within a row; -1 past the last block
    peaks: torch.Tensor  # per query: the estimated log-mass of its heaviest key block
    group: int
    query_blocks: int
    key_blocks: int
    exact_blocks: int  # The first key blocks, which outrank all others.


class Selection(NamedTuple):
    cutoffs: torch.Tensor  # per query block: the least worth that is kept
    schedules: torch.Tensor  # per query block: its kept blocks, the clear ones first
    counts: torch.Tensor  # per query block: how many are clear, and how many are kept


@entry_point
def weigh_blocks(
    centres: tl.tensor,
    centre_scales: tl.tensor,
    key_rows: tl.tensor,
    key_scales: tl.tensor,
    key_descriptor: tl.tensor,
    biases: tl.tensor,
    summaries: tl.tensor,
    summary_scales: tl.tensor,
    kept: tl.tensor,
    excess: tl.tensor,
    group: tl.int32,
    query_blocks: tl.int32,
    key_blocks: tl.int32,
    first_program: tl.int32,
    SPEC: tl.constexpr,
) -> None:
    """For a block of centres and COLUMNS key blocks: by how much the true log-mass exceeds the score of the mean."""
    TILES: tl.constexpr = BLOCK // SPEC.block_n
    width = table_width(key_blocks)
    program = first_program + tl.program_id(0)
    centre_block = program // (width // COLUMNS)
    plane = centre_block // tl.cdiv(query_blocks, BLOCK)
    if tl.load(kept + plane) < key_blocks:
        first = program % (width // COLUMNS) * COLUMNS
        columns = first + tl.arange(0, COLUMNS)
        queries = Queries(*load_queries(centres, centre_scales, centre_block, SPEC))
        k_head, v_head, scales = locate_keys(key_rows, key_scales, key_rows, plane // group, key_blocks, SPEC)
        keys = Keys(k_head, v_head, scales, key_descriptor, None, 0, plane // group)
        biases += (plane // group).to(tl.int64) * key_blocks * BLOCK
        masses = tl.full([BLOCK, COLUMNS], DEAD, tl.float32)
        peak = tl.full([BLOCK], DEAD, tl.float32)
        row_sum = tl.zeros([BLOCK], tl.float32)
        for index in range(first * TILES, tl.minimum(first + COLUMNS, key_blocks) * TILES):
            tile = tl.cast(index, tl.int32)
            scores = scores_of(queries, keys, tile, SPEC) + tl.load(biases + columns_of(tile, SPEC))[None, :]
            starts_block = tile % TILES == 0
            peak, row_sum = add_mass(tl.where(starts_block, -3e38, peak), tl.where(starts_block, 0.0, row_sum), scores)
            masses = tl.where(columns[None, :] == tile // TILES, (peak + tl.log2(row_sum))[:, None], masses)

        means = Keys(*locate_means(summaries, summary_scales, summaries, plane // group, width, SPEC))
        k = load_parts(means.k_head, first, None, COLUMNS, SPEC.k_size, SPEC.k_main, SPEC.k_tail, True)
        products = multiply_parts(queries.parts, k, tl.zeros([BLOCK, COLUMNS], tl.int32), SPEC).to(tl.float32)
        masses -= products * tl.load(means.scales.per_key + columns)[None, :] * queries.scale[:, None]
        rows = centre_block % tl.cdiv(query_blocks, BLOCK) * BLOCK + tl.arange(0, BLOCK)
        cells = (plane * query_blocks + rows).to(tl.int64)[:, None] * width + columns[None, :]
        tl.store(excess + cells, masses, mask=(rows < query_blocks)[:, None])


@entry_point
def rate_blocks(
    query_rows: tl.tensor,
    query_scales: tl.tensor,
    summaries: tl.tensor,
    summary_scales: tl.tensor,
    kept: tl.tensor,
    excess: tl.tensor,
    worth: tl.tensor,
    row_peaks: tl.tensor,
    bars: tl.tensor,
    group: tl.int32,
    query_blocks: tl.int32,
    key_blocks: tl.int32,
    exact_blocks: tl.int32,
    index_mask: tl.int32,
    first_program: tl.int32,
    SPEC: tl.constexpr,
) -> None:
    """A key block is worth the sum over the rows of its squared mass, relative to each row's heaviest block.

    So one row that needs it outweighs many that do not, and one row that a key of it decides outweighs all the rest.
    `bars` gets what `mark_needed_blocks` takes.
    """
    program = first_program + tl.program_id(0)
    plane = program // query_blocks
    if tl.load(kept + plane) < key_blocks:
        width = table_width(key_blocks)
        tiles = width // SPEC.block_n
        # The product is transposed here, so that the sum over the queries stays within each warp.
        first = program.to(tl.int64) * BLOCK
        rows = Head(query_rows, SPEC.k_size)
        parts = load_parts(rows, first, None, BLOCK, SPEC.k_size, SPEC.k_main, SPEC.k_tail, True)
        queries = Queries(parts, tl.load(query_scales + first + tl.arange(0, BLOCK))[None, :])
        means = Keys(*locate_means(summaries, summary_scales, summaries, plane // group, width, SPEC))
        excess += program.to(tl.int64) * width
        worth += program.to(tl.int64) * width
        peaks = tl.full([SPEC.block_n, BLOCK], DEAD, tl.float32)
        for index in range(tiles):
            tile = tl.cast(index, tl.int32)
            own_excess = tl.load(excess + columns_of(tile, SPEC))
            peaks = tl.maximum(peaks, turned_scores(means, tile, queries, SPEC) + own_excess[:, None])
        peak = tl.max(peaks, 0, keep_dims=True)
        tl.store(row_peaks + first + tl.arange(0, BLOCK)[None, :], peak)
        row_sums = tl.zeros([SPEC.block_n, BLOCK], tl.float32)
        for index in range(tiles):
            tile = tl.cast(index, tl.int32)
            columns = columns_of(tile, SPEC)
            own_excess = tl.load(excess + columns)
            masses = turned_scores(means, tile, queries, SPEC) + own_excess[:, None]
            # A mean hides one odd key that a few rows depend on. The scout is that key, and its score is exact.
            masses = tl.maximum(masses, turned_scores(means, tiles + tile, queries, SPEC))
            above = masses - peak
            shares = tl.exp2(tl.where(above > DECISIVE_BITS, DECISIVE_BITS, tl.minimum(above, 0.0)))
            is_live = own_excess > DEAD / 2
            row_sums += tl.where(is_live[:, None], shares, 0.0)
            bits = tl.where(is_live, rating_of(tl.sum(shares * shares, 1)), 0)
            bits = tl.where(columns < exact_blocks, ALWAYS, bits)
            tl.store(worth + columns, tl.where(columns < key_blocks, (bits | index_mask) - columns, -1))

        bar = peak + tl.log2(tl.sum(row_sums, 0, keep_dims=True)) - NEEDED_BITS
        tl.store(bars + first + tl.arange(0, BLOCK)[None, :], bar / tl.maximum(queries.scale, TINY))


@triton.jit
def turned_scores(means: Keys, tile: tl.tensor, queries: Queries, SPEC: tl.constexpr) -> tl.tensor:
    """[keys, queries]"""
    k = load_parts(means.k_head, tile * SPEC.block_n, None, SPEC.block_n, SPEC.k_size, SPEC.k_main, SPEC.k_tail)
    sums = multiply_parts(k, queries.parts, tl.full([SPEC.block_n, BLOCK], ORIGIN_BITS, tl.int32), SPEC)
    scales = tl.load(means.scales.per_key + columns_of(tile, SPEC))[:, None]
    return (sums.to(tl.float32, bitcast=True) * scales - ORIGIN * scales) * queries.scale


@entry_point
def choose_blocks(
    worth: tl.tensor,
    clear: tl.tensor,
    kept: tl.tensor,
    excess: tl.tensor,
    cutoffs: tl.tensor,
    schedules: tl.tensor,
    counts: tl.tensor,
    group: tl.int32,
    query_blocks: tl.int32,
    key_blocks: tl.int32,
    dense_blocks: tl.int32,
    WIDTH: tl.constexpr,
) -> None:
    """List one query block's worthiest key blocks, and take them out of its tail."""
    program = tl.program_id(0)
    plane = program // query_blocks
    if tl.load(kept + plane) > key_blocks:  # An earlier launch settled this head.
        return
    width = table_width(key_blocks)
    row = program.to(tl.int64) * width
    columns = tl.arange(0, WIDTH)
    exists = columns < key_blocks
    count = tl.where(program % query_blocks < dense_blocks, key_blocks, tl.load(kept + plane))
    ratings = tl.where(exists, tl.load(worth + row + columns, mask=exists & (count < key_blocks), other=0), -1)
    cutoff, count = keep_best(ratings, count, key_blocks)
    chosen = ratings >= cutoff
    is_clear = chosen & (tl.load(clear + (plane // group).to(tl.int64) * width + columns, mask=exists, other=0) != 0)
    clear_so_far = tl.cumsum(is_clear.to(tl.int32), 0)
    clear_count = tl.max(clear_so_far, 0)
    places = tl.where(is_clear, clear_so_far, clear_count + tl.cumsum(chosen.to(tl.int32), 0) - clear_so_far)
    tl.store(schedules + row + places - 1, columns, mask=chosen)
    tl.store(excess + row + columns, DEAD, mask=chosen)
    tl.store(cutoffs + program, cutoff)
    tl.store(counts + 2 * program, clear_count)
    tl.store(counts + 2 * program + 1, count)


def rate(queries: PackedQueries, keys: PackedKeys, kept: torch.Tensor, exact_blocks: int, run: Launcher) -> Rated:
    """Heads that keep all their blocks are not rated."""
    heads, query_blocks, width = len(queries.rows), queries.rows.shape[1] // BLOCK.value, keys.clear.shape[1]
    sizes = heads // len(keys.rows), query_blocks, keys.rows.shape[1] // BLOCK.value
    excess, worth = (like.new_empty((heads, query_blocks, width)) for like in (queries.scales, kept))
    described = uses_descriptors(run.tile, run.gpu)
    descriptors = describe_tiles(keys.rows[None], keys.values[None], run.spec) if described else (None, None)
    summaries = keys.summaries, keys.summary_scales
    peaks, bars = torch.empty_like(queries.scales), torch.empty_like(queries.scales)
    # With no V in shared memory, a GPU that loads ahead has room for a stage more.
    deeper = run._replace(tile=replace(run.tile, stages=3)) if run.tile.stages == 2 else run
    deeper(
        weigh_blocks,
        heads * queries.centres.shape[1] // BLOCK.value * width // COLUMNS.value,
        COLUMNS.value * BLOCK.value,
        (queries.centres, queries.centre_scales, keys.rows, keys.scales, descriptors[0], keys.biases, *summaries,
         kept, excess, *sizes),
    )  # fmt: skip
    tensors = (queries.rows, queries.scales, *summaries, kept, excess, worth, peaks, bars)
    run(rate_blocks, heads * query_blocks, 2 * width, (*tensors, *sizes, exact_blocks, index_mask_for(width)))
    mark_needed_blocks(queries, keys, bars, kept, worth, exact_blocks, deeper)
    return Rated(queries, keys, descriptors, run, excess, worth, peaks, *sizes, exact_blocks)


def choose(rated: Rated, kept: torch.Tensor, dense_blocks: int) -> Selection:
    """The first `dense_blocks` query blocks keep everything."""
    heads, blocks, _ = rated.worth.shape
    chosen = Selection(
        kept.new_empty((heads, blocks)), torch.empty_like(rated.worth), kept.new_empty((heads, blocks, 2))
    )
    rated.run.launch(
        choose_blocks,
        (heads * blocks, 1, 1),
        (
            rated.worth,
            rated.keys.clear,
            kept,
            rated.excess,
            *chosen,
            rated.group,
            blocks,
            rated.key_blocks,
            dense_blocks,
        ),
        *lanes_for(rated.key_blocks),
    )
    return chosen
