"""Q and K as INT8, in two launches: sampled statistics, then one pass over both.

All that precedes the rounding leaves the softmax as it is. K loses its mean, which shifts a row's scores alike.
Each channel of K is multiplied by what divides Q's. Both are rotated by one orthogonal matrix.
"""

from __future__ import annotations

from typing import NamedTuple

import torch

from ..launcher.dialect import tl, triton
from ..launcher.launch import Launch, entry_point
from ..masking.masks import live_strides
from .addressing import Head, live_keys, locate_head

SAMPLES = tl.constexpr(64)
OUTLIER_LOG2 = tl.constexpr(2.0)  # A sample four times the typical size would speak for all, and is dropped.
SAMPLING_NOISE = tl.constexpr(0.3)  # bits of imbalance that so few samples show by chance
# A tile's keys share one scale unless that makes some key's scale this much coarser than its own.
# Normal inputs stay under it; beyond it the attention kernel pays for a scale per key.
UNEVEN_RATIO = tl.constexpr(4.0)
TINY = tl.constexpr(1e-30)
SLAB = tl.constexpr(16)
SCALE_PADDING = tl.constexpr(4)  # room per tile after a head's key scales, a multiple of 16 bytes
MINUS_ONE_BITS = tl.constexpr(-0x40800000)
DOT_DEPTH = 32  # the narrowest INT8 product that NVIDIA's matrix units take


@triton.jit
def typical_rows(samples: tl.tensor, wanted: tl.tensor) -> tl.tuple:
    """Which samples may speak for the others, and how many they are, but at least 1."""
    size = tl.sum(tl.abs(samples), 1)
    usable = wanted & (size > 0) & (size < float("inf"))  # Zero padding says nothing about the other tokens.
    log_size = tl.log2(tl.where(usable, size, 1.0))
    typical = tl.sum(log_size, 0) / tl.maximum(tl.sum(usable.to(tl.float32), 0), 1.0)
    usable &= log_size <= typical + OUTLIER_LOG2
    return usable, tl.maximum(tl.sum(usable.to(tl.float32), 0), 1.0)


@triton.jit
def channel_moments(samples: tl.tensor, wanted: tl.tensor, SIZE: tl.constexpr, CENTRE: tl.constexpr) -> tl.tuple:
    """Each channel's mean (0 unless CENTRE), and its spread about that, relative to the other channels."""
    usable, count = typical_rows(samples, wanted)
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
def golden_places(numbers: tl.tensor, count: tl.tensor) -> tl.tensor:
    """Places in [0, count), by strides of the golden ratio so that no row of an image keeps time with them."""
    return (((numbers * 40503) & 0xFFFF).to(tl.int64) * count) >> 16


@triton.jit
def spread_samples(count: tl.tensor) -> tl.tensor:
    return golden_places(tl.arange(0, SAMPLES), count)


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
    key_samples = tl.load(key + keys[:, None] * key_n + channels[None, :], mask=in_head, other=0.0)
    query, query_n = locate_head(query, query_b, query_h, query_n, batch, head * group)
    rows = spread_samples(query_count) * query_n + (tl.arange(0, SAMPLES) % group).to(tl.int64) * (query_h // 8 * 8)
    query_samples = tl.load(query + rows[:, None] + channels[None, :], mask=in_head, other=0.0)
    mean, key_spread = channel_moments(key_samples.to(tl.float32), wanted, SIZE, True)
    _, query_spread = channel_moments(query_samples.to(tl.float32), tl.full([SAMPLES], True, tl.int1), SIZE, False)

    # Fixed, irregular signs keep the rotation from gathering a smooth vector into one channel.
    signs = 1.0 - 2.0 * (((channels * channels * 40503 + channels * 12347) >> 11) & 1).to(tl.float32)
    imbalance = tl.log2(query_spread / key_spread)
    imbalance -= tl.clamp(imbalance, -SAMPLING_NOISE, SAMPLING_NOISE)
    balance = tl.exp2(0.5 * imbalance) * signs
    statistics += tl.program_id(0).to(tl.int64) * (3 * WIDTH)
    tl.store(statistics + channels, mean)
    tl.store(statistics + WIDTH + channels, balance)
    tl.store(statistics + 2 * WIDTH + channels, 1.0 / balance)


@triton.jit
def slab_places(ROWS: tl.constexpr, WIDTH: tl.constexpr, RUN: tl.constexpr) -> tl.tuple:
    """The rows and channels of a block cut into slabs of RUN channels, which are stacked.

    Shaped so, a row lies in two threads and not in sixteen, and mixing its channels is cheap.
    """
    stacked = tl.arange(0, WIDTH // RUN * ROWS)[:, None]
    return stacked % ROWS, stacked // ROWS * RUN + tl.arange(0, RUN)[None, :]


@triton.jit
def load_slabs(
    head: Head,
    first_row: tl.tensor,
    count: tl.tensor,
    live: tl.tensor,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
    SIZE: tl.constexpr,
) -> tl.tensor:
    base, stride_n = head
    rows, channels = slab_places(ROWS, WIDTH, SLAB)
    pointers = base + first_row.to(tl.int64) * stride_n + (rows * stride_n + channels)
    block = tl.load(pointers, mask=live_keys(live, first_row + rows, count) & (channels < SIZE), other=0.0)
    return block.to(tl.float32).reshape(WIDTH // SLAB, ROWS, SLAB)


@triton.jit
def load_channels(statistics: tl.tensor, ROWS: tl.constexpr, WIDTH: tl.constexpr) -> tl.tensor:
    # In the block's own shape, or Triton would move the block to suit these few numbers.
    return tl.load(statistics + slab_places(ROWS, WIDTH, SLAB)[1]).reshape(WIDTH // SLAB, ROWS, SLAB)


@triton.constexpr_function
def partner_distance(stage: int, rows: int) -> int:
    """How many elements of a stack of slabs lie between channels that are 2^stage apart."""
    return (1 << stage) * (rows if 1 << stage >= SLAB else 1)


@triton.jit
def hadamard(block: tl.tensor, STAGES: tl.constexpr) -> tl.tensor:
    """Mix each run of 2^STAGES channels, so that no single one sets the scale. Lengths grow by 2^(STAGES/2)."""
    ROWS: tl.constexpr = block.shape[1]
    second = tl.arange(0, 2)[None, :, None] == 1
    for stage in tl.static_range(STAGES):
        # (a, b) becomes (a + b, a - b). Going through the sum needs no change of register layout.
        pairs = block.reshape(block.numel // 2 // partner_distance(stage, ROWS), 2, partner_distance(stage, ROWS))
        total = tl.sum(pairs, 1, keep_dims=True)
        block = tl.where(second, total - 2.0 * pairs, total).reshape(block.shape)
    return block


@triton.jit
def store_int8(
    head: Head, first_row: tl.tensor, count: tl.tensor, block: tl.tensor, peaks: tl.tensor, STORED: tl.constexpr
) -> None:
    PAIRS: tl.constexpr = block.shape[0] // 2
    ROWS: tl.constexpr = block.shape[1]
    # Adding 1.5 · 2^23 rounds to the nearest integer and leaves it in the low bits.
    rounded = block * (127.0 / tl.maximum(peaks, TINY))[None, :, None] + 12582912.0
    rounded = rounded.to(tl.int32, bitcast=True).to(tl.int8)
    # Q and K may share any order of channels. This one lets a thread store 16 bytes at once.
    rounded = rounded.reshape(PAIRS, 2, ROWS, 2, SLAB // 2).permute(0, 2, 3, 1, 4).reshape(PAIRS * ROWS, 2 * SLAB)
    base, stride_n = head
    rows, channels = slab_places(ROWS, PAIRS * 2 * SLAB, 2 * SLAB)
    pointers = base + first_row.to(tl.int64) * stride_n + (rows * stride_n + channels)
    tl.store(pointers, rounded, mask=(first_row + rows < count) & (channels < STORED))


@triton.jit
def row_peaks(block: tl.tensor) -> tl.tensor:
    # A float maximum drops NaN, and rounding would turn it into a number. As an integer it is above inf, and as
    # inf it reaches the output.
    bits = tl.max(tl.max(block.to(tl.int32, bitcast=True) & 0x7FFFFFFF, 0), 1)
    return tl.minimum(bits, 0x7F800000).to(tl.float32, bitcast=True)


@triton.jit
def shared_peaks(peaks: tl.tensor) -> tl.tuple:
    """The peak that each key is quantised by, the largest, and whether the keys keep their own."""
    largest = tl.max(peaks, 0)
    uneven = largest > tl.min(tl.where(peaks > 0, peaks, float("inf")), 0) * UNEVEN_RATIO
    return tl.where(uneven, peaks, largest), largest, uneven


class KeyScales(NamedTuple):
    """A head's quantisation scales along its keys, of K or of V: what one stored unit is worth."""

    per_key: tl.tensor
    per_tile: tl.tensor  # A tile whose keys have their own scales holds a negative marker.


class PerKeyScales(NamedTuple):
    """For keys that never share a scale."""

    per_key: tl.tensor


@triton.jit
def locate_scales(key_scales: tl.tensor, plane: tl.tensor, tile_count: tl.tensor, BLOCK_N: tl.constexpr) -> KeyScales:
    per_key = key_scales + plane.to(tl.int64) * tile_count * (BLOCK_N + SCALE_PADDING)
    return KeyScales(per_key, per_key + tile_count * BLOCK_N)


@triton.jit
def load_per_key_scales(scales: KeyScales, marker: tl.tensor, BLOCK_N: tl.constexpr) -> tl.tensor:
    # The marker names its tile. From the loop's own counter, the compiler would advance a pointer per key.
    tile = marker.to(tl.int32, bitcast=True) ^ MINUS_ONE_BITS
    return tl.load(scales.per_key + tile * BLOCK_N + tl.arange(0, BLOCK_N))


@entry_point
def quantize_rows(
    query: tl.tensor,
    key: tl.tensor,
    live: tl.tensor,
    statistics: tl.tensor,
    query_int8: tl.tensor,
    key_int8: tl.tensor,
    query_scales: tl.tensor,
    key_scales: tl.tensor,
    row_shifts: tl.tensor,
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
    programs_per_batch = (tile_count + group * query_blocks) * key_heads
    batch = tl.program_id(0) // programs_per_batch
    index = tl.program_id(0) % programs_per_batch // key_heads
    head = tl.program_id(0) % key_heads  # Heads lie side by side in memory, so they run side by side.
    plane = batch * key_heads + head
    statistics += plane.to(tl.int64) * (3 * WIDTH)

    if index < tile_count:
        keys = index * BLOCK_N + tl.arange(0, BLOCK_N)
        if live is not None:
            live += batch.to(tl.int64) * live_b + head.to(tl.int64) * live_h
        wanted = live_keys(live, keys, key_count)
        source = locate_head(key, key_b, key_h, key_n, batch, head)
        block = load_slabs(source, index * BLOCK_N, key_count, live, BLOCK_N, WIDTH, SIZE)
        block = (block - load_channels(statistics, BLOCK_N, WIDTH)) * load_channels(statistics + WIDTH, BLOCK_N, WIDTH)
        block = hadamard(block, STAGES)

        peaks, largest, uneven = shared_peaks(tl.where(wanted, row_peaks(block), 0.0))
        target = Head(key_int8 + plane.to(tl.int64) * key_count * STORED, STORED)
        store_int8(target, index * BLOCK_N, key_count, block, peaks, STORED)
        scales = locate_scales(key_scales, plane, tile_count, BLOCK_N)
        tl.store(scales.per_key + keys, peaks / 127.0)
        marker = (index | MINUS_ONE_BITS).to(tl.float32, bitcast=True)
        tl.store(scales.per_tile + index, tl.where(uneven, marker, largest / 127.0))
    else:
        member = (index - tile_count) // query_blocks
        first_row = (index - tile_count) % query_blocks * BLOCK_N
        rows = first_row + tl.arange(0, BLOCK_N)
        source = locate_head(query, query_b, query_h, query_n, batch, head * group + member)
        block = load_slabs(source, first_row, query_count, None, BLOCK_N, WIDTH, SIZE)
        if row_shifts is not None:
            shifts = tl.sum(tl.sum(block * load_channels(statistics, BLOCK_N, WIDTH), 0), 1)
            head_shifts = row_shifts + (plane.to(tl.int64) * group + member) * query_count
            tl.store(head_shifts + rows, shifts, mask=rows < query_count)
        block = hadamard(block * load_channels(statistics + 2 * WIDTH, BLOCK_N, WIDTH), STAGES)

        peaks = row_peaks(block)
        place = locate_head(query_int8, query_int8_b, query_int8_h, query_int8_n, batch, head * group + member)
        store_int8(place, first_row, query_count, block, peaks, STORED)
        row_scales = query_scales + (plane.to(tl.int64) * group + member) * query_count
        tl.store(row_scales + rows, peaks / (127.0 * (1 << STAGES)), mask=rows < query_count)


class Quantized(NamedTuple):
    query: torch.Tensor
    key: torch.Tensor
    query_scales: torch.Tensor
    key_scales: torch.Tensor
    size: int  # channels stored per row


def quantize(
    query: torch.Tensor,
    key: torch.Tensor,
    live: torch.Tensor | None,
    out: torch.Tensor,
    block_n: int,
    launch: Launch,
    row_shifts: torch.Tensor | None = None,
) -> Quantized:
    """INT8 Q borrows the rows of `out` where it fits: a program reads its queries before it writes over them.

    `row_shifts`, float32 B,H,N, gets what centring K takes from each row's products.
    """
    batches, heads, query_count, size = query.shape
    _, key_heads, key_count, _ = key.shape
    group = heads // key_heads
    shape = int8_shape(size)
    stored = shape["STORED"]
    tile_count = -(-key_count // block_n)
    planes = batches * key_heads

    query_int8 = out.view(torch.int8)
    if query_int8.shape[3] < stored:
        query_int8 = query.new_empty((batches, heads, query_count, stored), dtype=torch.int8)
    key_int8 = key.new_empty((batches, key_heads, key_count, stored), dtype=torch.int8)
    statistics = gather_statistics(query, key, live, launch)
    query_scales = statistics.new_empty(batches * heads * query_count)
    key_scales = statistics.new_empty(planes * tile_count * (block_n + SCALE_PADDING.value))
    launch(
        quantize_rows,
        (planes * (tile_count + group * -(-query_count // block_n)), 1, 1),
        (query, key, live, statistics, query_int8, key_int8, query_scales, key_scales, row_shifts,
         *query.stride()[:3], *key.stride()[:3], *live_strides(live), *query_int8.stride()[:3],
         key_heads, group, query_count, key_count),
        {**shape, "BLOCK_N": block_n},
        {"num_warps": block_n // 16},
    )  # fmt: skip
    return Quantized(query_int8, key_int8, query_scales, key_scales, stored)


def int8_shape(size: int) -> dict[str, int]:
    # 40 channels are stored as 64. Two half calls would save that memory, but take 261 TFLOP/s down to 207 (H200).
    stored = -(-size // DOT_DEPTH) * DOT_DEPTH
    stages = (stored & -stored).bit_length() - 1  # Runs of mixed channels must not cross the stored edge.
    return {"SIZE": size, "WIDTH": 1 << (stored - 1).bit_length(), "STORED": stored, "STAGES": stages}


def gather_statistics(
    query: torch.Tensor, key: torch.Tensor, live: torch.Tensor | None, launch: Launch
) -> torch.Tensor:
    batches, key_heads, key_count, size = key.shape
    width = int8_shape(size)["WIDTH"]
    statistics = key.new_empty(batches * key_heads * 3 * width, dtype=torch.float32)
    strides = (*query.stride()[:3], *key.stride()[:3], *live_strides(live))
    counts = (key_heads, query.shape[1] // key_heads, query.shape[2], key_count)
    arguments = (query, key, live, statistics, *strides, *counts)
    launch(sample_statistics, (batches * key_heads, 1, 1), arguments, {"SIZE": size, "WIDTH": width}, {"num_warps": 8})
    return statistics
