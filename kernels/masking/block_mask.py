"""The block mask, made ahead of attention: which key tiles to skip, which need no masking, and which keys are dead.

Each block of queries gets a schedule: [clear count, partial count, clear tiles →, ← partial tiles]. For a
mask of pairs one more number follows: whether the mainloop must add the mask to the clear tiles.
"""

from __future__ import annotations

from typing import NamedTuple

import torch

from .. import HIDING_GAP
from ..configs.tile import Tile
from ..launcher.dialect import tl, triton
from ..launcher.launch import Launch, entry_point
from .masks import LOG2_E, VECTOR, MaskRows, broadcast_strides, load_bias, locate_mask

GAP = tl.constexpr(HIDING_GAP)
MILD_BIAS = tl.constexpr(16384.0)  # The mainloops add a bias up to this size. A larger one could overflow in bits.
# A mask of pairs is read in thin strips of queries. In whole blocks, Flux's would be too few programs to fill a GPU.
STRIP = tl.constexpr(8)
STRIP_KEYS = tl.constexpr(1024)  # keys read at a time
ROW_KEYS = tl.constexpr(4096)  # the same, of a single row
LIST_TILES = tl.constexpr(128)  # tiles listed at a time
ALTERED_ONE_IN = tl.constexpr(4)  # With more altered tiles than that, adding the mask to all is the quicker way.


@triton.jit
def row_tops(mask_rows: MaskRows, key_count: tl.tensor, CHUNK: tl.constexpr, ALIGNED: tl.constexpr) -> tl.tensor:
    """[rows, 1]: each row's largest bias. Hiding is relative: a row of nothing but finfo.min attends to every key."""
    top = tl.zeros(mask_rows.row_offsets.shape, tl.float32)
    if not mask_rows.corner.dtype.element_ty.is_int():
        top -= float("inf")
        for first_key in tl.range(0, key_count, CHUNK, num_stages=1):
            top = tl.maximum(top, tl.max(load_bias(mask_rows, first_key + tl.arange(0, CHUNK), key_count, ALIGNED), 1))
        top = tl.where(top == float("-inf"), 0.0, top)
    return top[:, None]


@triton.jit
def seen_keys(bias: tl.tensor, top: tl.tensor) -> tl.tensor:
    return tl.max(tl.where(bias - top < -GAP, 0, 1), 0)


@triton.jit
def altered_keys(bias: tl.tensor, top: tl.tensor) -> tl.tensor:
    return tl.max(tl.where((bias == 0) & (top <= GAP), 0, 1), 0)


@triton.jit
def any_in_tile(flags: tl.tensor, BLOCK_N: tl.constexpr) -> tl.tensor:
    return tl.max(flags.reshape(flags.shape[0] // BLOCK_N, BLOCK_N), 1)


@triton.jit
def list_tiles(
    schedule: tl.tensor, tile_count: tl.tensor, counts: tl.tuple, tiles: tl.tensor, seen: tl.tensor, altered: tl.tensor
) -> tl.tuple:
    """Add these tiles to a schedule that holds `counts` clear and partial ones. Returns the new counts."""
    clear_count, partial_count = counts
    clear, partial = seen * (1 - altered), seen * altered
    tl.store(schedule + 1 + clear_count + tl.cumsum(clear, 0), tiles, mask=clear != 0)
    tl.store(schedule + 2 + tile_count - partial_count - tl.cumsum(partial, 0), tiles, mask=partial != 0)
    return clear_count + tl.sum(clear, 0), partial_count + tl.sum(partial, 0)


@entry_point
def list_key_tiles(
    mask: tl.tensor,
    schedules: tl.tensor,
    live: tl.tensor,
    biases: tl.tensor,
    stride_b: tl.int64,
    stride_h: tl.int64,
    stride_n: tl.int32,
    heads: tl.int32,
    key_count: tl.int32,
    BLOCK_N: tl.constexpr,
) -> None:
    """Write the schedule of a mask that all queries share.

    `biases`, for an additive one, gets BLOCK_N numbers for each one of the schedule. The first is the largest mild
    bias, by size, and the keys' own, in bits, start after two tiles.
    """
    plane = tl.program_id(0)
    zero = tl.zeros([], tl.int32)
    mask_row = locate_mask(mask, stride_b, stride_h, zero, stride_n, plane // heads, plane % heads, zero, 1, 1, False)
    top = row_tops(mask_row, key_count, ROW_KEYS, False)
    tile_count = tl.cdiv(key_count, BLOCK_N)
    schedule = schedules + plane.to(tl.int64) * (tile_count + 2)
    live += plane.to(tl.int64) * key_count
    if biases is not None:
        biases += plane.to(tl.int64) * (tile_count + 2) * BLOCK_N
        largest = 0.0
    counts = (zero, zero)
    for first_key in tl.range(0, key_count, ROW_KEYS, num_stages=1):
        keys = first_key + tl.arange(0, ROW_KEYS)
        bias = load_bias(mask_row, keys, key_count, False)
        seen = seen_keys(bias, top)
        if biases is None:
            altered = altered_keys(bias, top)
        else:
            own = bias.reshape(ROW_KEYS)
            altered = tl.where(tl.abs(own) <= MILD_BIAS, 1 - seen, 1)
            largest = tl.maximum(largest, tl.max(tl.where(altered == 0, tl.abs(own), 0.0), 0))
            tl.store(biases + 2 * BLOCK_N + keys, own * LOG2_E, mask=keys < key_count)
        tl.store(live + keys, seen.to(tl.int8), mask=keys < key_count)
        tiles = first_key // BLOCK_N + tl.arange(0, ROW_KEYS // BLOCK_N)
        counts = list_tiles(
            schedule, tile_count, counts, tiles, any_in_tile(seen, BLOCK_N), any_in_tile(altered, BLOCK_N)
        )
    tl.store(schedule, counts[0])
    tl.store(schedule + 1, counts[1])
    if biases is not None:
        tl.store(biases, largest)


@entry_point
def mark_tiles(
    mask: tl.tensor,
    marks: tl.tensor,
    live: tl.tensor,
    stride_b: tl.int64,
    stride_h: tl.int64,
    stride_m: tl.int32,
    stride_n: tl.int32,
    heads: tl.int32,
    query_count: tl.int32,
    key_count: tl.int32,
    block_m: tl.int32,
    BLOCK_N: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> None:
    """For one strip of queries, raise the flags of the keys that it sees, and of the tiles that it sees or alters.

    Strips share these flags and only ever raise them, so they need no atomics.
    """
    strips = tl.cdiv(query_count, STRIP)
    plane = tl.program_id(0) // strips
    first_query = tl.program_id(0) % strips * STRIP
    mask_rows = locate_mask(
        mask, stride_b, stride_h, stride_m, stride_n, plane // heads, plane % heads, first_query, query_count,
        STRIP, ALIGNED,
    )  # fmt: skip
    top = row_tops(mask_rows, key_count, STRIP_KEYS, ALIGNED)
    tile_count = tl.cdiv(key_count, BLOCK_N)
    marks += (plane.to(tl.int64) * tl.cdiv(query_count, block_m) + first_query // block_m) * (2 * tile_count + 1)
    if tl.max(tl.abs(top)) > MILD_BIAS:
        tl.store(marks + 2 * tile_count, 1)
    live += plane.to(tl.int64) * key_count
    for first_key in tl.range(0, key_count, STRIP_KEYS, num_stages=1):
        keys = first_key + tl.arange(0, STRIP_KEYS)
        bias = load_bias(mask_rows, keys, key_count, ALIGNED)
        seen = seen_keys(bias, top)
        tl.store(live + keys, 1, mask=(keys < key_count) & (seen != 0))
        tiles = first_key // BLOCK_N + tl.arange(0, STRIP_KEYS // BLOCK_N)
        altered = any_in_tile(altered_keys(bias, top), BLOCK_N)
        tl.store(marks + tiles, 1, mask=(tiles < tile_count) & (any_in_tile(seen, BLOCK_N) != 0))
        tl.store(marks + tile_count + tiles, 1, mask=(tiles < tile_count) & (altered != 0))


@entry_point
def list_marked_tiles(
    marks: tl.tensor,
    live: tl.tensor,
    schedules: tl.tensor,
    blocks: tl.int32,
    key_count: tl.int32,
    pair_loop: tl.int32,
    BLOCK_N: tl.constexpr,
) -> None:
    """Write one block of queries' schedule. Where most of its tiles are altered, all without a dead key are clear."""
    tile_count = tl.cdiv(key_count, BLOCK_N)
    marks += tl.program_id(0).to(tl.int64) * (2 * tile_count + 1)
    live += (tl.program_id(0) // blocks).to(tl.int64) * key_count
    schedule = schedules + tl.program_id(0).to(tl.int64) * (tile_count + 3)
    lead = tl.zeros([], tl.int32)
    for first_tile in tl.range(0, tile_count, LIST_TILES, num_stages=1):
        _, seen, altered = load_marks(marks, first_tile, tile_count)
        lead += tl.sum(seen * (altered * ALTERED_ONE_IN - 1), 0)
    biased = (pair_loop != 0) & (lead > 0) & (tl.load(marks + 2 * tile_count) == 0)

    counts = (tl.zeros([], tl.int32), tl.zeros([], tl.int32))
    for first_tile in tl.range(0, tile_count, LIST_TILES, num_stages=1):
        tiles, seen, altered = load_marks(marks, first_tile, tile_count)
        if biased:
            keys = first_tile * BLOCK_N + tl.arange(0, LIST_TILES * BLOCK_N)
            altered = any_in_tile(1 - tl.load(live + keys, keys < key_count, 0).to(tl.int32), BLOCK_N)
        counts = list_tiles(schedule, tile_count, counts, tiles, seen, altered)
    tl.store(schedule, counts[0])
    tl.store(schedule + 1, counts[1])
    tl.store(schedule + 2 + tile_count, biased.to(tl.int32))


@triton.jit
def load_marks(marks: tl.tensor, first_tile: tl.tensor, tile_count: tl.tensor) -> tl.tuple:
    tiles = first_tile + tl.arange(0, LIST_TILES)
    seen = tl.load(marks + tiles, tiles < tile_count, 0).to(tl.int32)
    return tiles, seen, tl.load(marks + tile_count + tiles, tiles < tile_count, 0).to(tl.int32)


class BlockMask(NamedTuple):
    strides: tuple[int, ...]  # 0 where it is broadcast
    rows: int  # mask rows per block of queries: 1 when all queries share one
    aligned: bool
    schedules: torch.Tensor  # [mask batches, mask heads, query blocks, 2 + key tiles]
    live: torch.Tensor  # [mask batches, 1 or key heads, keys]
    biases: torch.Tensor | None


def block_mask_of(
    mask: torch.Tensor,
    key_heads: int,
    key_count: int,
    tile: Tile,
    launch: Launch,
    pair_loop: bool = False,
) -> BlockMask:
    if mask.shape[2] == 1:
        block_mask = _of_key_mask(mask, key_count, tile, launch)
    else:
        block_mask = _of_pair_mask(mask, key_count, tile, launch, pair_loop)
    if mask.shape[1] > key_heads:  # A key lives if any head of its group sees it.
        return block_mask._replace(live=block_mask.live.unflatten(1, (key_heads, -1)).amax(2))
    return block_mask


def _of_key_mask(mask: torch.Tensor, key_count: int, tile: Tile, launch: Launch) -> BlockMask:
    batches, heads, _, _ = mask.shape
    strides = broadcast_strides(mask)
    schedules = mask.new_empty((batches, heads, 1, 2 + -(-key_count // tile.block_n)), dtype=torch.int32)
    live = mask.new_empty((batches, heads, key_count), dtype=torch.int8)
    biases = mask.new_empty(schedules.numel() * tile.block_n, dtype=torch.float32) if mask.is_floating_point() else None
    arguments = (mask, schedules, live, biases, *strides[:2], strides[3], heads, key_count)
    launch(list_key_tiles, (batches * heads, 1, 1), arguments, {"BLOCK_N": tile.block_n}, {"num_warps": 8})
    return BlockMask(strides, 1, False, schedules, live, biases)


def _of_pair_mask(mask: torch.Tensor, key_count: int, tile: Tile, launch: Launch, pair_loop: bool) -> BlockMask:
    batches, heads, query_count, _ = mask.shape
    strides = broadcast_strides(mask)
    aligned = strides[3] == 1 and not any(n % VECTOR.value for n in (*strides[:3], key_count))
    blocks, tile_count = -(-query_count // tile.block_m), -(-key_count // tile.block_n)
    marks = mask.new_zeros((batches, heads, blocks, 2 * tile_count + 1), dtype=torch.int8)
    live = mask.new_zeros((batches, heads, key_count), dtype=torch.int8)
    schedules = mask.new_zeros((batches, heads, blocks, 3 + tile_count), dtype=torch.int32)
    launch(
        mark_tiles,
        (batches * heads * -(-query_count // STRIP.value), 1, 1),
        (mask, marks, live, *strides, heads, query_count, key_count, tile.block_m),
        {"BLOCK_N": tile.block_n, "ALIGNED": aligned},
        {"num_warps": 4 if aligned else 8},
    )
    arguments = (marks, live, schedules, blocks, key_count, int(pair_loop))
    launch(list_marked_tiles, (batches * heads * blocks, 1, 1), arguments, {"BLOCK_N": tile.block_n}, {"num_warps": 4})
    return BlockMask(strides, tile.block_m, aligned, schedules, live, None)
