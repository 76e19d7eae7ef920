"""How kernels read a mask, and the schedules of tiles in its block mask."""

from __future__ import annotations

from typing import NamedTuple

import torch

from ..configs.tile import Tile
from ..launcher.dialect import tl, triton

LOG2_E = tl.constexpr(1.4426950408889634)
LOWEST_BIAS = tl.constexpr(-2e38)  # still finite when multiplied by log2(e), which finfo.min is not
VECTOR = tl.constexpr(8)
LONGEST_RUN = tl.constexpr(256)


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
def kept_finite(bias: tl.tensor) -> tl.tensor:
    return tl.where(bias < LOWEST_BIAS, LOWEST_BIAS, bias)


@triton.jit
def listed_place(visit: tl.tensor, clear: tl.tensor, tile_count: tl.tensor) -> tl.tensor:
    """A schedule lists its `clear` tiles from the start, and those with something masked from the end backwards."""
    return tl.where(visit < clear, visit, tile_count - 1 + clear - visit)


@triton.jit
def scheduled_tile(schedule: tl.tensor, index: tl.tensor) -> tl.tensor:
    return tl.cast(index, tl.int32) if schedule is None else tl.load(schedule + 2 + index)


@triton.jit
def tile_biases(biases: tl.tensor, tile: tl.tensor, BLOCK_N: tl.constexpr) -> tl.tensor:
    return tl.load(biases + (2 + tile) * BLOCK_N + tl.arange(0, BLOCK_N))[None, :]


@triton.jit
def pair_biases(mask_rows: MaskRows, tile: tl.tensor, BLOCK_N: tl.constexpr, ALIGNED: tl.constexpr) -> tl.tensor:
    """`load_bias` for a whole tile."""
    corner, row_offsets, stride_n = mask_rows
    keys = tl.arange(0, BLOCK_N)
    if ALIGNED:
        entries = tl.load(corner + tile * BLOCK_N + (row_offsets[:, None] + keys[None, :]))
    else:
        entries = tl.load(corner + tile * BLOCK_N * stride_n + (row_offsets[:, None] + keys[None, :] * stride_n))
    return tl.where(entries != 0, 0.0, float("-inf")) if corner.dtype.element_ty.is_int() else entries.to(tl.float32)


@triton.jit
def run_length(schedule: tl.tensor, start: tl.tensor, count: tl.tensor) -> tl.tensor:
    """How many of the clear tiles from place `start` on follow each other without a gap."""
    ahead = tl.arange(0, LONGEST_RUN)
    tiles = tl.load(schedule + 2 + start + ahead, mask=start + ahead < count, other=-1)
    return tl.sum((tiles == scheduled_tile(schedule, start) + ahead).to(tl.int32), 0)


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


def live_strides(live: torch.Tensor | None) -> tuple[int, ...]:
    return (0, 0) if live is None else broadcast_strides(live)[:2]
