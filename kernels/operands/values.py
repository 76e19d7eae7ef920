"""V for the precisions that sum each tile apart, in two launches: sampled statistics, then one pass.

A stored number is (v - mean) / (its channel's scale · its key's scale). A tile's keys share one scale unless some stand
far out. Steps are kept as their logarithms, which the softmax adds to its scores.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch

from ..launcher.dialect import tl, triton
from ..launcher.launch import Launch, entry_point
from ..masking.masks import live_strides
from .addressing import Head, live_keys, locate_head
from .narrow import DITHER, rounded_to
from .quantize import (
    MINUS_ONE_BITS,
    SCALE_PADDING,
    KeyScales,
    golden_places,
    live_span,
    locate_scales,
    spread_samples,
    typical_rows,
)
from .transpose import store_tiled

USUAL_SCALE = tl.constexpr(2.0**20)  # No scale is below 1, so that no logarithm is negative.
MORE_SAMPLES = tl.constexpr((256, 2048))
CLAMP_SPREADS = tl.constexpr(8.0)
LEAST_SPREAD = tl.constexpr(2.0**-50)


class Storage(NamedTuple):
    dtype: torch.dtype
    block_n: int
    reorder: bool  # as `stored_order` says

    def constants(self) -> dict[str, Any]:
        """PEAK is the largest stored number: with the largest weights, no tile's sum reaches fp16's 65,504.

        UNEVEN_BITS is how far a key may stand out before each key of its tile gets a scale of its own.
        """
        peak, uneven_bits = {
            torch.int8: (127.0, 2.0),
            torch.float8_e4m3fn: (min(3520 / self.block_n, 55.0), 4.0),
            torch.float16: (128.0, 8.0),
        }[self.dtype]
        return {"BLOCK_N": self.block_n, "REORDER": self.reorder, "PEAK": peak, "UNEVEN_BITS": uneven_bits}


@triton.jit
def power_of_two_above(number: tl.tensor) -> tl.tensor:
    """Dividing by it costs no digit."""
    return ((number.to(tl.int32, bitcast=True) + 0x7FFFFF) & 0x7F800000).to(tl.float32, bitcast=True)


@triton.jit
def refined(
    mean: tl.tensor,
    spread: tl.tensor,
    head: Head,
    live: tl.tensor,
    first: tl.tensor,
    span: tl.tensor,
    SIZE: tl.constexpr,
) -> tl.tuple:
    """The channels' means and spreads over an eighth of the rows, within MORE_SAMPLES. Outliers are clamped.

    An 8-bit weight that rounds to zero stands for this mean. Taken from 64 rows, it cost a clip up to 11 dB.
    """
    ROWS: tl.constexpr = 32 if mean.shape[0] > 128 else 64
    channels = tl.arange(0, mean.shape[0])[None, :]
    reach = spread[None, :] * CLAMP_SPREADS
    sums = tl.zeros([ROWS, mean.shape[0]], tl.float32)
    sizes, counts = tl.zeros_like(sums), tl.zeros([ROWS, 1], tl.float32)
    for start in tl.range(
        0, tl.minimum(tl.maximum(span // 8, MORE_SAMPLES[0]), MORE_SAMPLES[1]), 4 * ROWS, num_stages=1
    ):
        for quarter in tl.static_range(4):  # so that four loads are in flight
            keys = first + golden_places(start + quarter * ROWS + tl.arange(0, ROWS)[:, None], span)
            wanted = live_keys(live, keys, first + span)
            rows = tl.load(head.start + keys * head.row_stride + channels, channels < SIZE, 0.0).to(tl.float32)
            rows = tl.where(wanted, tl.minimum(tl.maximum(rows - mean[None, :], -reach), reach), 0.0)
            sums, sizes, counts = sums + rows, sizes + tl.abs(rows), counts + wanted.to(tl.float32)
    share = 1.0 / tl.maximum(tl.sum(counts), 1.0)
    return mean + tl.sum(sums, 0) * share, tl.sum(sizes, 0) * share


@entry_point
def sample_values(
    value: tl.tensor,
    live: tl.tensor,
    channel_scales: tl.tensor,
    stride_b: tl.int64,
    stride_h: tl.int64,
    stride_n: tl.int32,
    live_b: tl.int64,
    live_h: tl.int64,
    heads: tl.int32,
    key_count: tl.int32,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    CENTRE: tl.constexpr,
) -> None:
    """Write one head's scale and mean per channel. Without CENTRE the mean is 0 and the scale a power of two."""
    batch, head = tl.program_id(0) // heads, tl.program_id(0) % heads
    channels = tl.arange(0, WIDTH)
    first, span = 0, key_count
    if live is not None:
        live += batch.to(tl.int64) * live_b + head.to(tl.int64) * live_h
        first, span = live_span(live, key_count)
    keys = first + spread_samples(span)
    value, stride_n = locate_head(value, stride_b, stride_h, stride_n, batch, head)
    samples = tl.load(value + keys[:, None] * stride_n + channels[None, :], (channels < SIZE)[None, :], 0.0)
    samples = samples.to(tl.float32)
    usable, count = typical_rows(samples, live_keys(live, keys, key_count))

    mean = tl.zeros([WIDTH], tl.float32)
    if CENTRE:
        mean = tl.sum(tl.where(usable[:, None], samples, 0.0), 0) / count
    spread = tl.sum(tl.where(usable[:, None], tl.abs(samples - mean[None, :]), 0.0), 0) / count
    if CENTRE:
        mean, spread = refined(mean, spread, Head(value, stride_n), live, first, span, SIZE)
    # Loud channels are turned down, and none is turned up: it may be quiet only in the samples.
    varies = spread > LEAST_SPREAD
    typical = tl.sum(tl.log2(tl.where(varies, spread, 1.0)), 0) / tl.maximum(tl.sum(varies.to(tl.float32), 0), 1.0)
    spread = tl.maximum(spread, tl.where(tl.max(spread, 0) > LEAST_SPREAD, tl.exp2(typical), LEAST_SPREAD))
    channel_scales += tl.program_id(0).to(tl.int64) * (2 * SIZE)
    tl.store(
        channel_scales + channels, (spread if CENTRE else power_of_two_above(spread)) / USUAL_SCALE, channels < SIZE
    )
    tl.store(channel_scales + SIZE + channels, mean, channels < SIZE)


@triton.jit
def stored_order(KEYS: tl.constexpr, REORDER: tl.constexpr) -> tl.tensor:
    """Which key goes to each place. With REORDER, that is the order of `narrow.in_operand_order`."""
    places = tl.arange(0, KEYS)
    return (places & ~14) | ((places & 2) << 2) | ((places & 12) >> 1) if REORDER else places


@triton.jit
def standardised(block: tl.tensor, wanted: tl.tensor, channel_scales: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    """Rows of V without their mean and over their channels' scales, as float32. Unwanted ones are 0."""
    channels = tl.arange(0, block.shape[1])
    scale = tl.load(channel_scales + channels, channels < SIZE, 1.0)
    mean = tl.load(channel_scales + SIZE + channels, channels < SIZE, 0.0)
    return tl.where(wanted[:, None], (block.to(tl.float32) - mean[None, :]) * (1.0 / scale)[None, :], 0.0)


@triton.jit
def store_scaled(
    target: tl.tensor,
    scales: KeyScales,
    first_key: tl.tensor,
    keys: tl.tensor,
    block: tl.tensor,
    SIZE: tl.constexpr,
    BLOCK_N: tl.constexpr,
    PEAK: tl.constexpr,
    UNEVEN_BITS: tl.constexpr,
) -> None:
    """Store standardised rows, whole tiles of them, with their scales. No stored number is above PEAK."""
    DTYPE: tl.constexpr = target.dtype.element_ty
    # As an integer NaN is above inf, and as inf it reaches the output.
    peaks = tl.minimum(tl.max(block.to(tl.int32, bitcast=True) & 0x7FFFFFFF, 1), 0x7F800000)
    own = tl.maximum(peaks.to(tl.float32, bitcast=True) * (1.0 / PEAK), 1.0)
    if DTYPE.is_fp16():
        own = power_of_two_above(own)
    own_bits = tl.log2(own)
    largest = tl.max(own_bits, 0)
    typical = tl.sum(own_bits, 0) / tl.maximum(tl.sum((own > 1).to(tl.float32), 0), 1.0)
    uneven = (largest <= typical + UNEVEN_BITS) == 0
    tl.store(scales.per_key + keys, tl.where(uneven, own_bits, largest))
    tiles = first_key // BLOCK_N + tl.arange(0, block.shape[0] // BLOCK_N)
    tl.store(scales.per_tile + tiles, tl.where(uneven, (tiles | MINUS_ONE_BITS).to(tl.float32, bitcast=True), largest))

    share = 1.0 / tl.where(uneven, own, tl.max(own, 0))
    if DTYPE.is_fp8():  # as in `narrow`
        share *= 1.0 + DITHER * (((keys * 40503) & 0xFFFF).to(tl.float32) / 65536.0 - 0.5)
    if DTYPE.is_int():
        # Adding 1.5 · 2^23 rounds to the nearest integer and leaves it in the low bits.
        rounded = (block * share[:, None] + 12582912.0).to(tl.int32, bitcast=True).to(tl.int8)
    else:
        rounded = rounded_to(block * share[:, None], DTYPE)
    store_tiled(target, first_key, rounded, SIZE, BLOCK_N)


@entry_point
def scale_value_tiles(
    value: tl.tensor,
    live: tl.tensor,
    channel_scales: tl.tensor,
    target: tl.tensor,
    scales: tl.tensor,
    stride_b: tl.int64,
    stride_h: tl.int64,
    stride_n: tl.int32,
    live_b: tl.int64,
    live_h: tl.int64,
    heads: tl.int32,
    key_count: tl.int32,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK_N: tl.constexpr,
    REORDER: tl.constexpr,
    PEAK: tl.constexpr,
    UNEVEN_BITS: tl.constexpr,
) -> None:
    tile_count = tl.cdiv(key_count, BLOCK_N)
    batch = tl.program_id(0) // (tile_count * heads)
    first_key = tl.program_id(0) // heads % tile_count * BLOCK_N
    head = tl.program_id(0) % heads  # Heads lie side by side in memory, so they run side by side.
    plane = (batch * heads + head).to(tl.int64)
    if live is not None:
        live += batch.to(tl.int64) * live_b + head.to(tl.int64) * live_h
    rows, channels = stored_order(BLOCK_N, REORDER), tl.arange(0, WIDTH)
    wanted = live_keys(live, first_key + rows, key_count)
    value, stride_n = locate_head(value, stride_b, stride_h, stride_n, batch, head)
    pointers = value + first_key.to(tl.int64) * stride_n + (rows[:, None] * stride_n + channels[None, :])
    block = tl.load(pointers, wanted[:, None] & (channels < SIZE)[None, :], 0.0)
    if channel_scales is not None:
        block = standardised(block, wanted, channel_scales + plane * (2 * SIZE), SIZE)
    target += plane * tile_count * (BLOCK_N * SIZE)
    v_scales = locate_scales(scales, plane, tile_count, BLOCK_N)
    store_scaled(target, v_scales, first_key, first_key + rows, block, SIZE, BLOCK_N, PEAK, UNEVEN_BITS)


def sample_channel_scales(
    value: torch.Tensor, live: torch.Tensor | None, dtype: torch.dtype, launch: Launch
) -> torch.Tensor:
    """[batches, heads, 2 · D]: each channel's scale, then its mean."""
    batches, heads, key_count, size = value.shape
    channel_scales = value.new_empty((batches, heads, 2 * size), dtype=torch.float32)
    launch(
        sample_values,
        (batches * heads, 1, 1),
        (value, live, channel_scales, *value.stride()[:3], *live_strides(live), heads, key_count),
        {"SIZE": size, "WIDTH": triton.next_power_of_2(size), "CENTRE": dtype != torch.float16},
        {"num_warps": 8},
    )
    return channel_scales


def new_scales(like: torch.Tensor, tiles: int, block_n: int) -> torch.Tensor:
    return like.new_empty(tiles * (block_n + SCALE_PADDING.value), dtype=torch.float32)


def scale_values(
    value: torch.Tensor,
    live: torch.Tensor | None,
    channel_scales: torch.Tensor | None,
    storage: Storage,
    launch: Launch,
) -> tuple[torch.Tensor, torch.Tensor]:
    """The stored values, each head as [tiles, D, block_n], and their KeyScales.

    Without `channel_scales`, V must come standardised.
    """
    dtype, block_n, _ = storage
    batches, heads, key_count, size = value.shape
    tiles, width = -(-key_count // block_n), triton.next_power_of_2(size)
    target = value.new_empty((batches, heads, tiles * block_n, size), dtype=dtype)
    scales = new_scales(value, batches * heads * tiles, block_n)
    launch(
        scale_value_tiles,
        (batches * heads * tiles, 1, 1),
        (value, live, channel_scales, target, scales, *value.stride()[:3], *live_strides(live), heads, key_count),
        {"SIZE": size, "WIDTH": width, **storage.constants()},
        {"num_warps": 8 if block_n * width > 8192 else 4},
    )
    return target, scales
