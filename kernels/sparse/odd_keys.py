"""Keys that their block's mean hides, as those of a small object are. Each is tried against every query.

Too few rows depend on one for a sample to notice, and grouping gathers many of them in one block.
"""

from __future__ import annotations

import torch

from ..common.softmax import multiply_parts
from ..launcher.declarations import cdiv
from ..launcher.dialect import tl
from ..launcher.launch import entry_point
from ..operands.addressing import Head, load_parts
from .grouping import BLOCK
from .packing import PackedKeys, PackedQueries
from .ranking import NEEDED, index_mask_for, least_of_the_best, rating_of
from .tiles import Launcher, gather_parts, locate_keys, table_width

CHUNK = tl.constexpr(4096)  # the most keys that are compared with each other
CAPACITY = tl.constexpr(1024 + 64)  # of a chunk's list: a quarter of its keys, and padding
STRETCH = tl.constexpr(16)  # query blocks that one program tries
FOURFOLD = tl.constexpr(2 << 23)  # in a float's bits


@entry_point
def list_odd_keys(
    distances: tl.tensor,
    places: tl.tensor,
    counts: tl.tensor,
    chunks: tl.int32,
    start: tl.int32,
    key_count: tl.int32,
) -> None:
    """Of one chunk: the 64 keys farthest from their blocks' means, and all twice as far as the upper quartile.

    They are listed by their places in the order, and a block of -1 ends the list.
    """
    plane = tl.program_id(0) // chunks
    longest = tl.cdiv(key_count - start, chunks)
    first = start + tl.program_id(0) % chunks * longest
    length = tl.minimum(longest, key_count - first)
    lanes = tl.arange(0, CHUNK)
    squared = tl.load(distances + plane.to(tl.int64) * key_count + first + lanes, mask=lanes < length, other=0.0)
    ratings = tl.where(lanes < length, (rating_of(squared) | (CHUNK - 1)) - lanes, -1)
    farthest = least_of_the_best(ratings, tl.minimum(length, BLOCK), length)
    quartile = tl.min(tl.where(ratings >= least_of_the_best(ratings, length // 4, length), ratings, NEEDED), 0)
    is_odd = (ratings >= tl.minimum(farthest, quartile + FOURFOLD)) & (squared > 0)
    so_far = tl.cumsum(is_odd.to(tl.int32), 0)
    count = tl.max(so_far, 0)
    places += tl.program_id(0).to(tl.int64) * CAPACITY
    tl.store(places + so_far - 1, first + lanes, mask=is_odd)
    tl.store(places + count + tl.arange(0, BLOCK), -1)
    tl.store(counts + tl.program_id(0), count)


@entry_point
def try_odd_keys(
    places: tl.tensor,
    counts: tl.tensor,
    key_rows: tl.tensor,
    key_scales: tl.tensor,
    query_rows: tl.tensor,
    bars: tl.tensor,
    kept: tl.tensor,
    worth: tl.tensor,
    group: tl.int32,
    query_blocks: tl.int32,
    key_blocks: tl.int32,
    chunks: tl.int32,
    index_mask: tl.int32,
    first_program: tl.int32,
    SPEC: tl.constexpr,
) -> None:
    """One chunk's list against STRETCH query blocks. Each needs the block of a key that passes any of its bars."""
    program = first_program + tl.program_id(0)
    stretches = tl.cdiv(query_blocks, STRETCH)
    plane = program // stretches // chunks
    if tl.load(kept + plane) < key_blocks:
        first_block = plane * query_blocks + program % stretches * STRETCH
        end_block = tl.minimum(first_block + STRETCH, (plane + 1) * query_blocks)
        listing = (plane // group * chunks + program // stretches % chunks).to(tl.int64)
        k_head, _, scales = locate_keys(key_rows, key_scales, key_rows, plane // group, key_blocks, SPEC)
        rows = Head(query_rows, SPEC.k_size)
        for start in tl.range(0, tl.load(counts + listing), SPEC.block_n, num_stages=1):
            listed = tl.load(places + listing * CAPACITY + start + tl.arange(0, SPEC.block_n))
            k = gather_parts(k_head, tl.maximum(listed, 0), SPEC)
            k_scales = tl.load(scales.per_key + tl.maximum(listed, 0))[:, None]
            columns = listed // BLOCK
            for index in range(first_block, end_block):
                block = tl.cast(index, tl.int64)
                q = load_parts(rows, block * BLOCK, None, BLOCK, SPEC.k_size, SPEC.k_main, SPEC.k_tail, True)
                products = multiply_parts(k, q, tl.zeros([SPEC.block_n, BLOCK], tl.int32), SPEC).to(tl.float32)
                above = products * k_scales - tl.load(bars + block * BLOCK + tl.arange(0, BLOCK))[None, :]
                cells = worth + block * table_width(key_blocks) + columns
                tl.store(cells, (index_mask | NEEDED) - columns, mask=(tl.max(above, 1) > 0) & (listed >= 0))


def mark_needed_blocks(
    queries: PackedQueries,
    keys: PackedKeys,
    bars: torch.Tensor,
    kept: torch.Tensor,
    worth: torch.Tensor,
    exact_blocks: int,
    run: Launcher,
) -> None:
    """Raises their `worth`. `bars` has, for each query and in its own scale, the score of a key that it needs."""
    key_heads, count = keys.distances.shape
    heads, query_blocks, width = worth.shape
    start = exact_blocks * BLOCK.value  # Keys that stay exact are not grouped, so they would all seem odd.
    chunks = max(cdiv(count - start, CHUNK.value), 1)
    lists = keys.clear.new_empty((key_heads, chunks, CAPACITY.value)), keys.clear.new_empty((key_heads, chunks))
    listing = (keys.distances, *lists, chunks, start, count)
    run.launch(list_odd_keys, (key_heads * chunks, 1, 1), listing, {}, {"num_warps": 8})
    sizes = heads // key_heads, query_blocks, count // BLOCK.value, chunks, index_mask_for(width)
    arguments = (*lists, keys.rows, keys.scales, queries.rows, bars, kept, worth, *sizes)
    run(try_odd_keys, heads * chunks * cdiv(query_blocks, STRETCH.value), STRETCH.value * CAPACITY.value, arguments)
