"""Copies V with each tile of keys transposed. A Radeon otherwise gathers it from shared memory two bytes at a time."""

from __future__ import annotations

import torch

from ..launcher.dialect import tl, triton
from ..launcher.launch import Launch, entry_point
from ..masking.masks import live_strides
from .addressing import live_keys, load_block, locate_head

ROWS = tl.constexpr(64)  # keys per program


@triton.jit
def store_tiled(
    head: tl.tensor, first_row: tl.tensor, block: tl.tensor, SIZE: tl.constexpr, BLOCK_N: tl.constexpr
) -> None:
    """Store a block of rows into a head laid out as [tiles, SIZE, BLOCK_N]."""
    rows = tl.arange(0, block.shape[0])
    channels = tl.arange(0, block.shape[1])
    # Triton loses track of alignment in these divisions, and would store each element on its own.
    RUN: tl.constexpr = min(block.shape[0], BLOCK_N)
    corner = head + (first_row // BLOCK_N).to(tl.int64) * (SIZE * BLOCK_N) + first_row % BLOCK_N // RUN * RUN
    places = tl.max_contiguous(tl.multiple_of(rows // BLOCK_N * (SIZE * BLOCK_N) + rows % BLOCK_N, RUN), RUN)
    offsets = places[:, None] + channels[None, :] * BLOCK_N
    tl.store(corner + offsets, block, mask=(channels < SIZE)[None, :])


@entry_point
def transpose_rows(
    source: tl.tensor,
    live: tl.tensor,
    target: tl.tensor,
    stride_b: tl.int64,
    stride_h: tl.int64,
    stride_n: tl.int32,
    live_b: tl.int64,
    live_h: tl.int64,
    heads: tl.int32,
    key_count: tl.int32,
    stored_keys: tl.int32,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    blocks = stored_keys // ROWS
    plane = tl.program_id(0) // blocks
    first_row = tl.program_id(0) % blocks * ROWS
    if live is not None:
        live += (plane // heads).to(tl.int64) * live_b + (plane % heads).to(tl.int64) * live_h
    wanted = live_keys(live, first_row + tl.arange(0, ROWS), key_count)
    head = locate_head(source, stride_b, stride_h, stride_n, plane // heads, plane % heads)
    block = load_block(head, first_row, wanted, ROWS, 0, WIDTH, SIZE)
    store_tiled(target + plane.to(tl.int64) * stored_keys * SIZE, first_row, block, SIZE, BLOCK_N)


def padded_keys(key_count: int, block_n: int) -> int:
    """Keys in a transposed copy, which holds whole tiles and whole programs' rows."""
    return key_count + -key_count % max(block_n, ROWS.value)


def to_tiles(source: torch.Tensor, live: torch.Tensor | None, block_n: int, launch: Launch) -> torch.Tensor:
    """A copy with dead keys and padding zero. Its shape says B,H,N,D, but each head is [tiles, D, block_n]."""
    batches, heads, key_count, size = source.shape
    stored_keys = padded_keys(key_count, block_n)
    target = source.new_empty((batches, heads, stored_keys, size))
    launch(
        transpose_rows,
        (batches * heads * stored_keys // ROWS.value, 1, 1),
        (source, live, target, *source.stride()[:3], *live_strides(live), heads, key_count, stored_keys),
        {"SIZE": size, "WIDTH": 1 << (size - 1).bit_length(), "BLOCK_N": block_n},
        {"num_warps": 8},
    )
    return target
