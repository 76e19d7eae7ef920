"""Reads a mask once ahead of attention: which key tiles to skip, which need no masking, and which keys are dead."""

from __future__ import annotations

from typing import NamedTuple

import torch

from . import HIDING_GAP
from .dialect import tl, triton
from .launch import Launch, entry_point
from .tile import Tile

LOG2_E = tl.constexpr(1.4426950408889634)
GAP = tl.constexpr(HIDING_GAP)
MILD_BIAS = tl.constexpr(16.0)  # The hot loop adds a bias per key up to this size: its fixed anchor has room for that.
VECTOR = tl.constexpr(8)
LONGEST_RUN = tl.constexpr(256)
SURVEY_ELEMENTS = 4096  # read per step


class MaskRows(NamedTuple):
    corner: tl.tensor
    row_offsets: tl.tensor
    key_stride: tl.tensor


@triton.jit
def locate_mask(
    mask: tl.tensor,
    stride_b: tl.tensor,
    stride_h: tl.tensor,
    stride_m: tl.tensor,
    stride_n: tl.tensor,
    batch: tl.tensor,
    head: tl.tensor,
    first_query: tl.tensor,
    query_count: tl.tensor,
    ROWS: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> MaskRows:
    """Where a block of queries' mask rows start. Rows past the last query repeat it."""
    corner = batch.to(tl.int64) * stride_b + head.to(tl.int64) * stride_h + first_query.to(tl.int64) * stride_m
    rows = tl.minimum(tl.arange(0, ROWS), query_count - 1 - first_query)
    if ALIGNED:
        corner = corner // VECTOR * VECTOR
        stride_m = stride_m // VECTOR * VECTOR
    return MaskRows(mask + corner, rows * stride_m, stride_n)


@triton.jit
def load_bias(mask_rows: MaskRows, keys: tl.tensor, key_count: tl.tensor, ALIGNED: tl.constexpr) -> tl.tensor:
    """[ROWS, keys] of a boolean or additive mask, as float32 to add to the scores. Past the last key it is -inf."""
    corner, row_offsets, stride_n = mask_rows
    if ALIGNED:
        exists = keys < key_count // VECTOR * VECTOR
        offsets = keys
    else:
        exists = keys < key_count
        offsets = keys * stride_n
    # Adding a dimension keeps the load's layout from spreading, or Triton computes the softmax once in each.
    if row_offsets.shape[0] == 1:
        entries = tl.load(corner + offsets, mask=exists, other=0)[None, :]
    else:
        entries = tl.load(corner + (row_offsets[:, None] + offsets[None, :]), mask=exists[None, :], other=0)
        entries = entries[:, :, None].reshape(entries.shape)
    if corner.dtype.element_ty.is_int():
        bias = tl.where(entries != 0, 0.0, float("-inf"))
    else:
        bias = tl.where(exists[None, :], entries.to(tl.float32), float("-inf"))
    return bias


@triton.jit
def scheduled_tile(schedule: tl.tensor, index: tl.tensor) -> tl.tensor:
    return tl.cast(index, tl.int32) if schedule is None else tl.load(schedule + 2 + index)


@triton.jit
def tile_biases(biases: tl.tensor, tile: tl.tensor, BLOCK_N: tl.constexpr) -> tl.tensor:
    return tl.load(biases + (2 + tile) * BLOCK_N + tl.arange(0, BLOCK_N))[None, :]


@triton.jit
def run_length(schedule: tl.tensor, start: tl.tensor, count: tl.tensor) -> tl.tensor:
    """How many of the clear tiles from place `start` on follow each other without a gap."""
    ahead = tl.arange(0, LONGEST_RUN)
    tiles = tl.load(schedule + 2 + start + ahead, mask=start + ahead < count, other=-1)
    return tl.sum((tiles == scheduled_tile(schedule, start) + ahead).to(tl.int32), 0)


@entry_point
def survey_mask(
    mask: tl.tensor,
    schedules: tl.tensor,
    live: tl.tensor,
    biases: tl.tensor,
    stride_b: tl.int64,
    stride_h: tl.int64,
    stride_m: tl.int32,
    stride_n: tl.int32,
    heads: tl.int32,
    query_count: tl.int32,
    key_count: tl.int32,
    ROWS: tl.constexpr,
    BLOCK_N: tl.constexpr,
    TILES: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> None:
    """Write one block of queries' schedule: [clear count, partial count, clear tiles →, ← partial tiles].

    `biases`, for an additive mask that all queries share, gets BLOCK_N numbers for each one of the schedule. The first
    is the largest mild bias, by size, and the keys' own, in bits, start after two tiles.
    """
    blocks = tl.cdiv(query_count, ROWS)
    plane = tl.program_id(0) // blocks
    first_query = tl.program_id(0) % blocks * ROWS
    mask_rows = locate_mask(
        mask, stride_b, stride_h, stride_m, stride_n, plane // heads, plane % heads, first_query, query_count,
        ROWS, ALIGNED,
    )  # fmt: skip
    tile_count = tl.cdiv(key_count, BLOCK_N)
    schedule = schedules + tl.program_id(0).to(tl.int64) * (tile_count + 2)
    live += plane.to(tl.int64) * key_count
    STEP: tl.constexpr = TILES * BLOCK_N

    # Hiding is relative: a row that is finfo.min throughout attends to every key.
    top = tl.zeros([ROWS], tl.float32)
    if not mask.dtype.element_ty.is_int():
        top -= float("inf")
        for first_key in tl.range(0, key_count, STEP, num_stages=1):
            top = tl.maximum(top, tl.max(load_bias(mask_rows, first_key + tl.arange(0, STEP), key_count, ALIGNED), 1))
        top = tl.where(top == float("-inf"), 0.0, top)

    clear_count = 0
    partial_count = 0
    if biases is not None:
        biases += tl.program_id(0).to(tl.int64) * (tile_count + 2) * BLOCK_N
        largest = 0.0
    for first_tile in tl.range(0, tile_count, TILES, num_stages=1):
        keys = first_tile * BLOCK_N + tl.arange(0, STEP)
        bias = load_bias(mask_rows, keys, key_count, ALIGNED)
        # Per key, the most demanding row: 0 hidden, 1 seen. And whether any row adds something.
        seen = tl.max(tl.where(bias - top[:, None] < -GAP, 0, 1), 0)
        if biases is None:
            biased = tl.max(tl.where((bias == 0) & (top[:, None] <= GAP), 0, 1), 0)
        else:
            own = bias.reshape(STEP)
            biased = tl.where(tl.abs(own) <= MILD_BIAS, 1 - seen, 1)
            largest = tl.maximum(largest, tl.max(tl.where(biased == 0, tl.abs(own), 0.0), 0))
            tl.store(biases + 2 * BLOCK_N + keys, own * LOG2_E, mask=keys < key_count)
        # Blocks of queries share these flags and only ever raise them, so they need no atomics.
        tl.store(live + keys, seen.to(tl.int8), mask=(keys < key_count) & ((seen != 0) | (ROWS == 1)))

        tiles = first_tile + tl.arange(0, TILES)
        clear = 1 - tl.max(biased.reshape(TILES, BLOCK_N), 1)
        partial = tl.max(seen.reshape(TILES, BLOCK_N), 1) - clear
        tl.store(schedule + 1 + clear_count + tl.cumsum(clear, 0), tiles, mask=clear != 0)
        tl.store(schedule + 2 + tile_count - partial_count - tl.cumsum(partial, 0), tiles, mask=partial != 0)
        clear_count += tl.sum(clear, 0)
        partial_count += tl.sum(partial, 0)
    tl.store(schedule, clear_count)
    tl.store(schedule + 1, partial_count)
    if biases is not None:
        tl.store(biases, largest)


class Survey(NamedTuple):
    strides: tuple[int, ...]  # 0 where it is broadcast
    rows: int  # mask rows per block of queries: 1 when all queries share one
    aligned: bool
    schedules: torch.Tensor  # [mask batches, mask heads, query blocks, 2 + key tiles]
    live: torch.Tensor  # [mask batches, 1 or key heads, keys]
    biases: torch.Tensor | None


def broadcast_strides(tensor: torch.Tensor) -> tuple[int, ...]:
    return tuple(stride if size > 1 else 0 for size, stride in zip(tensor.shape, tensor.stride(), strict=True))


def readable(mask: torch.Tensor, key_count: int, tile: Tile) -> torch.Tensor:
    """A 4-D mask in a type that kernels load, with each broadcast dimension shrunk to 1."""
    if 0 in mask.stride():
        mask = mask[tuple(slice(None) if stride else slice(1) for stride in mask.stride())]
    if mask.dtype == torch.bool:
        mask = mask.view(torch.int8)
    elif mask.dtype == torch.float64:
        mask = mask.float()
    if mask.stride(2) * tile.block_m + mask.stride(3) * key_count >= 2**31:  # Offsets in a block are 32-bit.
        mask = mask.contiguous()
    return mask


def survey(
    mask: torch.Tensor, key_heads: int, key_count: int, tile: Tile, launch: Launch, bias_loop: bool = True
) -> Survey:
    batches, heads, query_count, _ = mask.shape
    strides = broadcast_strides(mask)
    rows = tile.block_m if query_count > 1 else 1
    aligned = rows > 1 and strides[3] == 1 and not any(n % VECTOR.value for n in (*strides[:3], key_count))

    blocks = -(-query_count // rows)
    schedules = mask.new_empty((batches, heads, blocks, 2 + -(-key_count // tile.block_n)), dtype=torch.int32)
    live = (mask.new_zeros if rows > 1 else mask.new_empty)((batches, heads, key_count), dtype=torch.int8)
    has_biases = bias_loop and rows == 1 and mask.is_floating_point()
    biases = mask.new_empty(schedules.numel() * tile.block_n, dtype=torch.float32) if has_biases else None
    tiles = max(SURVEY_ELEMENTS // (rows * tile.block_n), 1)
    launch(
        survey_mask,
        (batches * heads * blocks, 1, 1),
        (mask, schedules, live, biases, *strides, heads, query_count, key_count),
        {"ROWS": rows, "BLOCK_N": tile.block_n, "TILES": tiles, "ALIGNED": aligned},
        {"num_warps": 8},
    )
    if heads > key_heads:  # A key lives if any head of its group sees it.
        live = live.unflatten(1, (key_heads, -1)).amax(2)
    return Survey(strides, rows, aligned, schedules, live, biases)


def schedules_of(seen: torch.Tensor, key_count: int, tile: Tile) -> torch.Tensor:
    """What `survey_mask` would write, from a boolean [batches or 1, heads or 1, query blocks or 1, key tiles]."""
    clear = seen.clone()
    clear[..., key_count // tile.block_n :] = False  # A ragged last tile is partial, and so listed last.
    tiles = clear.logical_not().to(torch.int8).argsort(dim=3, stable=True)
    return torch.cat([clear.sum(3, keepdim=True), (seen & ~clear).sum(3, keepdim=True), tiles], 3).int()


def live_strides(live: torch.Tensor | None) -> tuple[int, ...]:
    return (0, 0) if live is None else broadcast_strides(live)[:2]
