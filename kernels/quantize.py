"""Q and K as INT8, in two launches: sampled statistics, then one pass over both.

Every step before the rounding leaves the softmax as it is. K loses its mean, which shifts a row's scores alike.
Each channel of K is multiplied by what divides Q's. Both are rotated by one orthogonal matrix.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from .addressing import block_pointers, live_keys, load_block, locate_head
from .launch import Launch, entry_point
from .masks import live_strides

SAMPLES = tl.constexpr(64)
OUTLIER_LOG2 = tl.constexpr(2.0)  # A sample four times the typical size would speak for all, and is dropped.
# A tile's keys share one step unless that makes some key's step this much coarser than its own.
# Normal inputs stay under it; beyond it the attention kernel pays for a step per key.
UNEVEN_RATIO = tl.constexpr(4.0)
TINY = tl.constexpr(1e-30)
DOT_DEPTH = 32  # the narrowest INT8 product that NVIDIA's matrix units take


@triton.jit
def channel_moments(samples: tl.tensor, wanted: tl.tensor, SIZE: tl.constexpr, CENTRE: tl.constexpr) -> tl.tuple:
    """Each channel's mean (0 unless CENTRE), and its spread about that, relative to the other channels."""
    size = tl.sum(tl.abs(samples), 1)
    usable = wanted & (size > 0) & (size < float("inf"))  # Zero padding says nothing about the other tokens.
    log_size = tl.log2(tl.where(usable, size, 1.0))
    typical = tl.sum(log_size, 0) / tl.maximum(tl.sum(usable.to(tl.float32), 0), 1.0)
    usable &= log_size <= typical + OUTLIER_LOG2
    count = tl.maximum(tl.sum(usable.to(tl.float32), 0), 1.0)

    mean = tl.zeros([samples.shape[1]], tl.float32)
    if CENTRE:
        mean = tl.sum(tl.where(usable[:, None], samples, 0.0), 0) / count
    spread = tl.sum(tl.where(usable[:, None], tl.abs(samples - mean[None, :]), 0.0), 0)
    relative = spread / (tl.sum(spread, 0) / SIZE + TINY)
    # The floor bounds the harm of a channel that is quiet only in the samples. Fewer samples earn less trust.
    return mean, relative + 2.0 / count


@triton.jit
def live_span(live: tl.tensor, key_count: tl.tensor) -> tl.tuple:
    """The first live key, and how many keys lie from there to the last."""
    first = key_count - 1
    last = 0
    for start in tl.range(0, key_count, 4096, num_stages=1):
        keys = start + tl.arange(0, 4096)
        wanted = live_keys(live, keys, key_count)
        first = tl.minimum(first, tl.min(tl.where(wanted, keys, key_count), 0))
        last = tl.maximum(last, tl.max(tl.where(wanted, keys, 0), 0))
    return first, tl.maximum(last - first + 1, 1)


@triton.jit
def spread_samples(count: tl.tensor) -> tl.tensor:
    """SAMPLES places in [0, count), by steps of the golden ratio so that no row of an image keeps time with them."""
    fraction = (tl.arange(0, SAMPLES) * 40503) & 0xFFFF
    return (fraction.to(tl.int64) * count) >> 16


@entry_point
def sample_statistics(
    query: tl.tensor,
    key: tl.tensor,
    live: tl.tensor,
    statistics: tl.tensor,
    query_b: tl.int64,
    query_h: tl.int64,
    query_n: tl.int32,
    key_b: tl.int64,
    key_h: tl.int64,
    key_n: tl.int32,
    live_b: tl.int64,
    live_h: tl.int64,
    key_heads: tl.int32,
    group: tl.int32,
    query_count: tl.int32,
    key_count: tl.int32,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """Write one key head's [K's mean, K's multiplier, Q's multiplier] per channel."""
    batch = tl.program_id(0) // key_heads
    head = tl.program_id(0) % key_heads
    channels = tl.arange(0, WIDTH)
    in_head = (channels < SIZE)[None, :]

    keys = spread_samples(key_count)
    if live is not None:
        live += batch.to(tl.int64) * live_b + head.to(tl.int64) * live_h
        first, span = live_span(live, key_count)
        keys = first + spread_samples(span)
    wanted = live_keys(live, keys, key_count)
    key, key_n = locate_head(key, key_b, key_h, key_n, batch, head)
    samples = tl.load(key + keys[:, None] * key_n + channels[None, :], mask=in_head, other=0.0)
    mean, key_spread = channel_moments(samples.to(tl.float32), wanted, SIZE, True)

    query, query_n = locate_head(query, query_b, query_h, query_n, batch, head * group)
    rows = spread_samples(query_count) * query_n + (tl.arange(0, SAMPLES) % group).to(tl.int64) * (query_h // 8 * 8)
    samples = tl.load(query + rows[:, None] + channels[None, :], mask=in_head, other=0.0)
    _, query_spread = channel_moments(samples.to(tl.float32), tl.full([SAMPLES], True, tl.int1), SIZE, False)

    # Fixed, irregular signs keep the rotation from gathering a smooth vector into one channel.
    signs = 1.0 - 2.0 * (((channels * channels * 40503 + channels * 12347) >> 11) & 1).to(tl.float32)
    balance = tl.sqrt(query_spread / key_spread) * signs
    statistics += tl.program_id(0).to(tl.int64) * (3 * WIDTH)
    tl.store(statistics + channels, mean)
    tl.store(statistics + WIDTH + channels, balance)
    tl.store(statistics + 2 * WIDTH + channels, 1.0 / balance)


@triton.jit
def hadamard(block: tl.tensor, STAGES: tl.constexpr) -> tl.tensor:
    """Mix each run of 2^STAGES channels, so that no single one sets the step. Lengths grow by 2^(STAGES/2)."""
    ROWS: tl.constexpr = block.shape[0]
    WIDTH: tl.constexpr = block.shape[1]
    sign = (1 - 2 * tl.arange(0, 2)).to(tl.float32)[None, None, :, None]
    for stage in tl.static_range(STAGES):
        pairs = block.reshape(ROWS, WIDTH >> (stage + 1), 2, 1 << stage)
        # (a, b) becomes (a + b, a - b). Going through the sum needs no change of register layout.
        total = tl.sum(pairs, 2, keep_dims=True)
        block = (total + pairs * (sign - 1.0)).reshape(ROWS, WIDTH)
    return block


@triton.jit
def store_int8(
    head: tl.tuple, first_row: tl.tensor, wanted: tl.tensor, block: tl.tensor, peaks: tl.tensor, STORED: tl.constexpr
) -> None:
    # Adding 1.5 · 2^23 rounds to the nearest integer and leaves it in the low bits.
    rounded = block * (127.0 / tl.maximum(peaks, TINY))[:, None] + 12582912.0
    pointers = block_pointers(head, first_row, block.shape[0], 0, block.shape[1])
    stored = wanted[:, None] & (tl.arange(0, block.shape[1]) < STORED)[None, :]
    tl.store(pointers, rounded.to(tl.int32, bitcast=True).to(tl.int8), mask=stored)


@triton.jit
def row_peaks(block: tl.tensor) -> tl.tensor:
    # The maximum drops NaN, and rounding would turn it into a number. As inf it reaches the output.
    return tl.max(tl.where(block == block, tl.abs(block), float("inf")), 1)


@entry_point
def quantize_rows(
    query: tl.tensor,
    key: tl.tensor,
    live: tl.tensor,
    statistics: tl.tensor,
    query_int8: tl.tensor,
    key_int8: tl.tensor,
    query_steps: tl.tensor,
    key_steps: tl.tensor,
    query_b: tl.int64,
    query_h: tl.int64,
    query_n: tl.int32,
    key_b: tl.int64,
    key_h: tl.int64,
    key_n: tl.int32,
    live_b: tl.int64,
    live_h: tl.int64,
    query_int8_b: tl.int64,
    query_int8_h: tl.int64,
    query_int8_n: tl.int32,
    key_heads: tl.int32,
    group: tl.int32,
    query_count: tl.int32,
    key_count: tl.int32,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    STORED: tl.constexpr,
    STAGES: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """Quantise BLOCK_N rows: a tile of keys, or, after a key head's last tile, rows of its queries."""
    tile_count = tl.cdiv(key_count, BLOCK_N)
    query_blocks = tl.cdiv(query_count, BLOCK_N)
    programs_per_head = tile_count + group * query_blocks
    plane = tl.program_id(0) // programs_per_head
    index = tl.program_id(0) % programs_per_head
    batch = plane // key_heads
    head = plane % key_heads
    statistics += plane.to(tl.int64) * (3 * WIDTH) + tl.arange(0, WIDTH)

    if index < tile_count:
        keys = index * BLOCK_N + tl.arange(0, BLOCK_N)
        if live is not None:
            wanted = live_keys(live + batch.to(tl.int64) * live_b + head.to(tl.int64) * live_h, keys, key_count)
        else:
            wanted = keys < key_count
        source = locate_head(key, key_b, key_h, key_n, batch, head)
        block = load_block(source, index * BLOCK_N, wanted, BLOCK_N, 0, WIDTH, SIZE).to(tl.float32)
        block = hadamard((block - tl.load(statistics)[None, :]) * tl.load(statistics + WIDTH)[None, :], STAGES)

        peaks = tl.where(wanted, row_peaks(block), 0.0)
        largest = tl.max(peaks, 0)
        uneven = largest > tl.min(tl.where(peaks > 0, peaks, float("inf")), 0) * UNEVEN_RATIO
        peaks = tl.where(uneven, peaks, largest)
        target = (key_int8 + plane.to(tl.int64) * key_count * STORED, STORED)
        store_int8(target, index * BLOCK_N, keys < key_count, block, peaks, STORED)
        # One head's steps: one per key, then one per tile, which is negative where the keys have their own.
        steps = key_steps + plane.to(tl.int64) * tile_count * (BLOCK_N + 1)
        tl.store(steps + keys, peaks / 127.0)
        tl.store(steps + tile_count * BLOCK_N + index, tl.where(uneven, -1.0, largest / 127.0))
    else:
        member = (index - tile_count) // query_blocks
        first_row = (index - tile_count) % query_blocks * BLOCK_N
        rows = first_row + tl.arange(0, BLOCK_N)
        wanted = rows < query_count
        source = locate_head(query, query_b, query_h, query_n, batch, head * group + member)
        block = load_block(source, first_row, wanted, BLOCK_N, 0, WIDTH, SIZE).to(tl.float32)
        block = hadamard(block * tl.load(statistics + 2 * WIDTH)[None, :], STAGES)

        peaks = row_peaks(block)
        place = locate_head(query_int8, query_int8_b, query_int8_h, query_int8_n, batch, head * group + member)
        store_int8(place, first_row, wanted, block, peaks, STORED)
        row_steps = query_steps + (plane.to(tl.int64) * group + member) * query_count
        tl.store(row_steps + rows, peaks / (127.0 * (1 << STAGES)), mask=wanted)


class Quantized(NamedTuple):
    query: torch.Tensor
    key: torch.Tensor
    query_steps: torch.Tensor
    key_steps: torch.Tensor
    size: int  # channels stored per row


def quantize(
    query: torch.Tensor, key: torch.Tensor, live: torch.Tensor | None, out: torch.Tensor, block_n: int, launch: Launch
) -> Quantized:
    """INT8 Q borrows the rows of `out` where it fits: a program reads its queries before it writes over them."""
    batches, heads, query_count, size = query.shape
    _, key_heads, key_count, _ = key.shape
    group = heads // key_heads
    stored = -(-size // DOT_DEPTH) * DOT_DEPTH
    width = 1 << (stored - 1).bit_length()
    tile_count = -(-key_count // block_n)
    planes = batches * key_heads

    query_int8 = out.view(torch.int8)
    if query_int8.shape[3] < stored:
        query_int8 = query.new_empty((batches, heads, query_count, stored), dtype=torch.int8)
    key_int8 = key.new_empty((batches, key_heads, key_count, stored), dtype=torch.int8)
    statistics = key.new_empty(planes * 3 * width, dtype=torch.float32)
    query_steps = statistics.new_empty(batches * heads * query_count)
    key_steps = statistics.new_empty(planes * tile_count * (block_n + 1))

    strides = (*query.stride()[:3], *key.stride()[:3], *live_strides(live))
    counts = (key_heads, group, query_count, key_count)
    launch(
        sample_statistics,
        (planes, 1, 1),
        (query, key, live, statistics, *strides, *counts),
        {"SIZE": size, "WIDTH": width},
        {"num_warps": 8},
    )
    stages = (stored & -stored).bit_length() - 1  # Runs of channels must not cross the stored edge.
    launch(
        quantize_rows,
        (planes * (tile_count + group * -(-query_count // block_n)), 1, 1),
        (query, key, live, statistics, query_int8, key_int8, query_steps, key_steps,
         *strides, *query_int8.stride()[:3], *counts),
        {"SIZE": size, "WIDTH": width, "STORED": stored, "STAGES": stages, "BLOCK_N": block_n},
        {"num_warps": min(max(block_n * width // 1024, 1), 16)},
    )  # fmt: skip
    return Quantized(query_int8, key_int8, query_steps, key_steps, stored)
