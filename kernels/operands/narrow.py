"""Copies K or V into a narrower float type, scaled to fit: FP8 for speed, or fp16 where bf16 has no dot product."""

from __future__ import annotations

import torch

from ..launcher.dialect import INTERPRETING, tl, triton
from ..launcher.launch import Launch, entry_point
from ..masking.masks import live_strides
from .addressing import Head, block_pointers, live_keys, load_block, locate_head
from .transpose import ROWS, padded_keys, store_tiled

MOST_CHUNKS = tl.constexpr(32)  # programs that share one head
CHUNK_KEYS = 256  # at least, which keeps the partial sums small beside the copy
COUNT_ROOM = tl.constexpr(4)  # 16 bytes, which keeps the next share aligned
FP8_PEAK = tl.constexpr(440.0)  # of 448, which leaves room for the dither
DITHER = tl.constexpr(2.0**-7)  # one ulp of bf16
INTERPRETED = tl.constexpr(INTERPRETING)


@triton.jit
def fp16_scale(peak: tl.tensor) -> tl.tensor:
    """The power of two that brings `peak` under 2^15. Dividing by it costs a bf16 number no digit."""
    exponent = (peak.to(tl.int32, bitcast=True) >> 23) & 0xFF
    return (tl.maximum(exponent - 14, 1) << 23).to(tl.float32, bitcast=True)


@triton.jit
def rounded_to(block: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    if INTERPRETED and DTYPE.is_fp8():  # The interpreter loses the carry when it rounds up to a power of two.
        block = ((block.to(tl.int32, bitcast=True) + (1 << 19)) >> 20 << 20).to(tl.float32, bitcast=True)
    return block.to(DTYPE)


@triton.jit
def in_operand_order(block: tl.tensor) -> tl.tensor:
    """Reorder each run of 16 keys (the columns) as NVIDIA's FP8 product wants them from a score tile.

    A thread holds scores 0, 1, 8 and 9, and must supply four neighbours. Reordering P and V alike moves nothing.
    """
    HEIGHT: tl.constexpr = block.shape[0]
    KEYS: tl.constexpr = block.shape[1]
    return block.reshape(HEIGHT, KEYS // 16, 2, 4, 2).permute(0, 1, 3, 2, 4).reshape(HEIGHT, KEYS)


@entry_point
def measure_channels(
    source: tl.tensor,
    live: tl.tensor,
    partials: tl.tensor,
    stride_b: tl.int64,
    stride_h: tl.int64,
    stride_n: tl.int32,
    live_b: tl.int64,
    live_h: tl.int64,
    heads: tl.int32,
    chunks: tl.int32,
    key_count: tl.int32,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """Write each channel's largest magnitude, then its sum, then the count, over one share of a head's live keys."""
    plane = tl.program_id(0) // chunks
    head = locate_head(source, stride_b, stride_h, stride_n, plane // heads, plane % heads)
    if live is not None:
        live += (plane // heads).to(tl.int64) * live_b + (plane % heads).to(tl.int64) * live_h
    peak = tl.zeros([ROWS, WIDTH], tl.float32)
    total = tl.zeros([ROWS, WIDTH], tl.float32)
    count = tl.zeros([ROWS], tl.float32)
    for first_row in tl.range(tl.program_id(0) % chunks * ROWS, key_count, chunks * ROWS, num_stages=STAGES):
        wanted = live_keys(live, first_row + tl.arange(0, ROWS), key_count)
        block = load_block(head, tl.cast(first_row, tl.int32), wanted, ROWS, 0, WIDTH, SIZE).to(tl.float32)
        peak = tl.maximum(peak, tl.abs(block))
        total += block
        count += wanted.to(tl.float32)
    partials += tl.program_id(0).to(tl.int64) * (2 * WIDTH + COUNT_ROOM)
    tl.store(partials + tl.arange(0, WIDTH), tl.max(peak, 0))
    tl.store(partials + WIDTH + tl.arange(0, WIDTH), tl.sum(total, 0))
    tl.store(partials + 2 * WIDTH, tl.sum(count, 0))


@entry_point
def narrow_rows(
    source: tl.tensor,
    live: tl.tensor,
    partials: tl.tensor,
    target: tl.tensor,
    scales: tl.tensor,
    stride_b: tl.int64,
    stride_h: tl.int64,
    stride_n: tl.int32,
    live_b: tl.int64,
    live_h: tl.int64,
    heads: tl.int32,
    chunks: tl.int32,
    key_count: tl.int32,
    stored_keys: tl.int32,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    STAGES: tl.constexpr,
    PER_CHANNEL: tl.constexpr,
    REORDER: tl.constexpr,
    TILE_KEYS: tl.constexpr,
) -> None:
    """Write one share of a head's keys as (source - mean) / scale, and the head's [scale, mean] per channel."""
    FP8: tl.constexpr = target.dtype.element_ty.is_fp8()
    plane = tl.program_id(0) // chunks
    channels = tl.arange(0, WIDTH)
    head = locate_head(source, stride_b, stride_h, stride_n, plane // heads, plane % heads)
    if live is not None:
        live += (plane // heads).to(tl.int64) * live_b + (plane % heads).to(tl.int64) * live_h

    partials += (plane.to(tl.int64) * chunks + tl.arange(0, MOST_CHUNKS)) * (2 * WIDTH + COUNT_ROOM)
    written = tl.arange(0, MOST_CHUNKS) < chunks
    shares = partials[:, None] + channels[None, :]
    peak = tl.max(tl.load(shares, written[:, None], 0.0), 0)
    if not PER_CHANNEL:
        peak = tl.maximum(peak, tl.max(peak, 0))
    if FP8:
        # Without its mean, V gives flat scores nothing that P's coarse rounding could bias.
        count = tl.sum(tl.load(partials + 2 * WIDTH, written, 0.0), 0)
        mean = tl.sum(tl.load(shares + WIDTH, written[:, None], 0.0), 0) / tl.maximum(count, 1.0)
        scale = tl.maximum((peak + tl.abs(mean)) / FP8_PEAK, 1e-30)
    else:
        mean = tl.zeros([WIDTH], tl.float32)
        scale = fp16_scale(peak)
    if tl.program_id(0) % chunks == 0:
        scales += plane.to(tl.int64) * (2 * SIZE)
        tl.store(scales + channels, scale, mask=channels < SIZE)
        tl.store(scales + SIZE + channels, mean, mask=channels < SIZE)

    target += plane.to(tl.int64) * stored_keys * SIZE
    for chunk in tl.range(tl.program_id(0) % chunks, tl.cdiv(stored_keys, ROWS), chunks, num_stages=STAGES):
        first_row = tl.cast(chunk, tl.int32) * ROWS
        keys = first_row + tl.arange(0, ROWS)
        wanted = live_keys(live, keys, key_count)
        block = load_block(head, first_row, wanted, ROWS, 0, WIDTH, SIZE).to(tl.float32)
        scaled = tl.where(wanted[:, None], (block - mean[None, :]) * (1.0 / scale)[None, :], 0.0)
        if FP8:
            # Shifted by a mean, bf16's few values would round with a bias, which many keys do not average away.
            scaled *= 1.0 + DITHER * (((keys * 40503) & 0xFFFF).to(tl.float32) / 65536.0 - 0.5)[:, None]
        scaled = rounded_to(scaled, target.dtype.element_ty)
        if REORDER:
            scaled = tl.trans(in_operand_order(tl.trans(scaled)))
        if TILE_KEYS:
            store_tiled(target, first_row, scaled, SIZE, TILE_KEYS)
        else:
            stored = (keys < stored_keys)[:, None] & (channels < SIZE)[None, :]
            tl.store(block_pointers(Head(target, SIZE), first_row, ROWS, 0, WIDTH), scaled, mask=stored)


def narrow(
    source: torch.Tensor,
    live: torch.Tensor | None,
    dtype: torch.dtype,
    launch: Launch,
    *,
    per_channel: bool,
    stages: int,
    tile_keys: int = 0,
    reorder: bool = False,
) -> tuple[torch.Tensor, torch.Tensor]:
    """A B,H,N,D copy in `dtype`, and its scales. With `tile_keys`, it is laid out as by `transpose.to_tiles`."""
    batches, heads, key_count, size = source.shape
    stored_keys = padded_keys(key_count, tile_keys) if tile_keys else key_count
    shape = {"SIZE": size, "WIDTH": 1 << (size - 1).bit_length(), "STAGES": stages}
    chunks = min(max(key_count // CHUNK_KEYS, 1), MOST_CHUNKS.value)
    grid = (batches * heads * chunks, 1, 1)
    target = source.new_empty((batches, heads, stored_keys, size), dtype=dtype)
    partials = source.new_empty(grid[0] * (2 * shape["WIDTH"] + COUNT_ROOM.value), dtype=torch.float32)
    scales = partials.new_empty(batches * heads * 2 * size)
    scalars = (*source.stride()[:3], *live_strides(live), heads, chunks, key_count)
    launch(measure_channels, grid, (source, live, partials, *scalars), shape, {"num_warps": 8})
    launch(
        narrow_rows,
        grid,
        (source, live, partials, target, scales, *scalars, stored_keys),
        {**shape, "PER_CHANNEL": per_channel, "REORDER": reorder, "TILE_KEYS": tile_keys},
        {"num_warps": 8},
    )
    return target, scales
