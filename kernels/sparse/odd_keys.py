"""Keys that their block's mean hides, as those of a small object are. Each is tried against every query.

Too few rows depend on one for a sample to notice, and grouping gathers many of them in one block.
"""

from __future__ import annotations

from typing import NamedTuple

import torch

from ..common.softmax import Queries, multiply_parts
from ..launcher.declarations import cdiv
from ..launcher.dialect import tl, triton
from ..launcher.launch import Launch, entry_point
from ..operands.addressing import Head
from .grouping import BLOCK
from .packing import PackedKeys
from .ranking import NEEDED, least_of_the_best, rating_of
from .tiles import gather_parts

CHUNK = tl.constexpr(4096)  # the most keys that are compared with each other
CAPACITY = tl.constexpr(1024 + 64)  # of a chunk's list: a quarter of its keys, and padding
FOURFOLD = tl.constexpr(2 << 23)  # in a float's bits


class OddKeys(NamedTuple):
    places: torch.Tensor  # [key heads, chunks, CAPACITY], in the order. A block of -1 ends each list.
    counts: torch.Tensor


@entry_point
def list_odd_keys(
    distances: tl.tensor,
    places: tl.tensor,
    counts: tl.tensor,
    chunks: tl.int32,
    start: tl.int32,
    key_count: tl.int32,
) -> None:
    """Of one chunk: the 64 keys farthest from their blocks' means, and all twice as far as the upper quartile."""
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


@triton.jit
def try_listed(
    listed: tl.tensor,
    queries: Queries,
    bar: tl.tensor,
    k_head: Head,
    scales: tl.tensor,
    worth: tl.tensor,
    index_mask: tl.tensor,
    SPEC: tl.constexpr,
) -> None:
    places = tl.load(listed + tl.arange(0, SPEC.block_n))
    k = gather_parts(k_head, tl.maximum(places, 0), SPEC)
    products = multiply_parts(k, queries.parts, tl.zeros([SPEC.block_n, BLOCK], tl.int32), SPEC).to(tl.float32)
    scores = products * tl.load(scales + tl.maximum(places, 0))[:, None] * queries.scale
    is_needed = (tl.max(scores - bar, 1) > 0) & (places >= 0)
    columns = places // BLOCK
    tl.store(worth + columns, (index_mask | NEEDED) - columns, mask=is_needed)


@triton.jit
def mark_needed_blocks(
    places: tl.tensor,
    counts: tl.tensor,
    chunks: tl.tensor,
    queries: Queries,
    bar: tl.tensor,
    k_head: Head,
    scales: tl.tensor,
    worth: tl.tensor,
    index_mask: tl.tensor,
    SPEC: tl.constexpr,
) -> None:
    """Those with an odd key whose score passes some row's `bar`. `queries` and `bar` have a column for each row."""
    TILES: tl.constexpr = BLOCK // SPEC.block_n
    # Most lists are one block long. A flat loop over those can load ahead, and a nested one cannot.
    for index in range(chunks * TILES):
        tile = tl.cast(index, tl.int32)
        listed = places + tile // TILES * CAPACITY + tile % TILES * SPEC.block_n
        try_listed(listed, queries, bar, k_head, scales, worth, index_mask, SPEC)
    for chunk in tl.range(0, chunks, num_stages=1):
        for first in tl.range(BLOCK, tl.load(counts + chunk), SPEC.block_n, num_stages=1):
            listed = places + tl.cast(chunk, tl.int32) * CAPACITY + first
            try_listed(listed, queries, bar, k_head, scales, worth, index_mask, SPEC)


def find_odd_keys(keys: PackedKeys, exact_blocks: int, launch: Launch) -> OddKeys:
    """Keys that stay exact are left out. They are not grouped, so they would all seem odd."""
    heads, count = keys.distances.shape
    start = exact_blocks * BLOCK.value
    chunks = max(cdiv(count - start, CHUNK.value), 1)
    odd = OddKeys(keys.clear.new_empty((heads, chunks, CAPACITY.value)), keys.clear.new_empty((heads, chunks)))
    arguments = (keys.distances, *odd, chunks, start, count)
    launch(list_odd_keys, (heads * chunks, 1, 1), arguments, {}, {"num_warps": 8})
    return odd
