"""Copies Q, K and V into block order, with Q and K as the dense kernel's INT8, and sums each block up in one row."""

from __future__ import annotations

from typing import NamedTuple

import torch

from ..configs.tile import Tile
from ..launcher.dialect import tl, triton
from ..launcher.launch import Launch, entry_point
from ..masking.masks import LOG2_E
from ..operands.addressing import Head, block_pointers, locate_head
from ..operands.quantize import (
    MINUS_ONE_BITS,
    SCALE_PADDING,
    SLAB,
    hadamard,
    int8_shape,
    load_channels,
    locate_scales,
    row_peaks,
    shared_peaks,
    slab_places,
    store_int8,
)
from ..operands.transpose import store_tiled
from ..operands.values import Storage, new_scales, scale_values, standardised, store_scaled, stored_order
from .grouping import BLOCK, TINY, gather_rows

WARPS = {"num_warps": 4}  # With 8, a row of slabs would span warps, which is three times slower.
# The bias of a key or block that does not count. It is finite, so that the online softmax never meets inf - inf.
DEAD = tl.constexpr(-1e30)


class PackedQueries(NamedTuple):
    """Heads lead each tensor. Rows are padded to whole blocks, and the centres to whole blocks of centres."""

    rows: torch.Tensor
    scales: torch.Tensor  # in bits, with the softmax's scale
    centres: torch.Tensor  # each block's mean
    centre_scales: torch.Tensor


class PackedKeys(NamedTuple):
    rows: torch.Tensor
    scales: torch.Tensor
    values: torch.Tensor
    biases: torch.Tensor  # per key, in bits
    clear: torch.Tensor  # per block: whether all its biases are 0
    summaries: torch.Tensor  # each block's mean; then each block's scout, the key farthest from that mean
    summary_scales: torch.Tensor
    mean_values: torch.Tensor
    value_scales: tuple[torch.Tensor | None, ...]  # of the values and of their means, where tiles are summed apart
    distances: torch.Tensor  # per key: squared, from its block's mean, times its share of the block


@triton.jit
def gather_slabs(
    head: Head, order: tl.tensor, first: tl.tensor, count: tl.tensor, SIZE: tl.constexpr, WIDTH: tl.constexpr
) -> tl.tensor:
    rows, channels = slab_places(BLOCK, WIDTH, SLAB)
    exists = first + rows < count
    tokens = tl.load(order + first + rows, mask=exists, other=0).to(tl.int64)
    block = tl.load(head.start + tokens * head.row_stride + channels, mask=exists & (channels < SIZE), other=0.0)
    return block.to(tl.float32).reshape(WIDTH // SLAB, BLOCK, SLAB)


@triton.jit
def store_summary(
    rows: tl.tensor, scales: tl.tensor, place: tl.tensor, row: tl.tensor, unit: tl.tensor, STORED: tl.constexpr
) -> None:
    peak = row_peaks(row)
    store_int8(Head(rows, STORED), place, place + 1, row, peak, STORED)
    tl.store(scales + place + tl.arange(0, 1), peak * unit)


@entry_point
def pack_query_blocks(
    query: tl.tensor,
    order: tl.tensor,
    statistics: tl.tensor,
    rows: tl.tensor,
    scales: tl.tensor,
    centres: tl.tensor,
    centre_scales: tl.tensor,
    query_h: tl.int64,
    query_n: tl.int32,
    order_h: tl.int64,
    group: tl.int32,
    count: tl.int32,
    padded_blocks: tl.int32,
    softmax_scale: tl.float32,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    STORED: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    blocks = tl.cdiv(count, BLOCK)
    plane = tl.program_id(0) // blocks
    index = tl.program_id(0) % blocks
    first = index * BLOCK
    padded = blocks * BLOCK
    source = locate_head(query, 0, query_h, query_n, plane, plane)
    block = gather_slabs(source, order + plane * order_h, first, count, SIZE, WIDTH)
    statistics += (plane // group).to(tl.int64) * (3 * WIDTH)
    block = hadamard(block * load_channels(statistics + 2 * WIDTH, BLOCK, WIDTH), STAGES)

    unit = softmax_scale * (LOG2_E / (127.0 * (1 << STAGES)))
    peaks = row_peaks(block)
    start = plane.to(tl.int64) * padded
    store_int8(Head(rows + start * STORED, STORED), first, padded, block, peaks, STORED)
    tl.store(scales + start + first + tl.arange(0, BLOCK), peaks * unit)
    centre = tl.sum(block, 1, keep_dims=True) / tl.minimum(count - first, BLOCK)
    store_summary(centres, centre_scales, plane * padded_blocks + index, centre, unit, STORED)


@triton.jit
def shares_in_block(bias: tl.tensor) -> tl.tensor:
    shares = tl.where(bias > DEAD, tl.exp2(bias - tl.max(bias, 0)), 0.0)
    return shares / (tl.sum(shares, 0) + TINY)


@triton.jit
def order_biases(
    bias: tl.tensor,
    bias_h: tl.tensor,
    order: tl.tensor,
    plane: tl.tensor,
    places: tl.tensor,
    count: tl.tensor,
    biases: tl.tensor,
    clear: tl.tensor,
) -> tl.tuple:
    """Stores one block's biases, and whether all are 0. Returns its tokens and those biases."""
    tokens = tl.load(order + plane.to(tl.int64) * count + places, mask=places < count, other=0)
    own_bias = tl.where(places < count, 0.0, DEAD)
    if bias is not None:
        own_bias = tl.minimum(own_bias, tl.load(bias + plane * bias_h + tokens))
    tl.store(biases + places, own_bias)
    tl.store(clear, tl.min((own_bias == 0).to(tl.int32), 0))
    return tokens, own_bias


@entry_point
def pack_scaled_value_blocks(
    value: tl.tensor,
    bias: tl.tensor,
    order: tl.tensor,
    channel_scales: tl.tensor,
    value_scales: tl.tensor,
    values: tl.tensor,
    mean_values: tl.tensor,
    biases: tl.tensor,
    clear: tl.tensor,
    value_h: tl.int64,
    value_n: tl.int32,
    bias_h: tl.int64,
    count: tl.int32,
    padded_blocks: tl.int32,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK_N: tl.constexpr,
    REORDER: tl.constexpr,
    PEAK: tl.constexpr,
    UNEVEN_BITS: tl.constexpr,
) -> None:
    """The means are left standardised, in float32."""
    blocks = tl.cdiv(count, BLOCK)
    plane = tl.program_id(0) // blocks
    index = tl.program_id(0) % blocks
    start = plane.to(tl.int64) * blocks * BLOCK
    places = index * BLOCK + stored_order(BLOCK, REORDER)
    clear += plane * padded_blocks + index
    tokens, own_bias = order_biases(bias, bias_h, order, plane, places, count, biases + start, clear)
    v = gather_rows(locate_head(value, 0, value_h, value_n, plane, plane), tokens, own_bias > DEAD, SIZE, WIDTH)
    v = standardised(v, own_bias > DEAD, channel_scales + plane * (2 * SIZE), SIZE)
    scales = locate_scales(value_scales, plane, blocks * (BLOCK // BLOCK_N), BLOCK_N)
    store_scaled(values + start * SIZE, scales, index * BLOCK, places, v, SIZE, BLOCK_N, PEAK, UNEVEN_BITS)
    channels = tl.arange(0, WIDTH)
    mean_values += (plane.to(tl.int64) * padded_blocks + index) * SIZE + channels
    tl.store(mean_values, tl.sum(v * shares_in_block(own_bias)[:, None], 0), mask=channels < SIZE)


@entry_point
def pack_value_blocks(
    value: tl.tensor,
    bias: tl.tensor,
    order: tl.tensor,
    values: tl.tensor,
    mean_values: tl.tensor,
    biases: tl.tensor,
    clear: tl.tensor,
    value_h: tl.int64,
    value_n: tl.int32,
    bias_h: tl.int64,
    count: tl.int32,
    padded_blocks: tl.int32,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    TILED: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    blocks = tl.cdiv(count, BLOCK)
    plane = tl.program_id(0) // blocks
    index = tl.program_id(0) % blocks
    start = plane.to(tl.int64) * blocks * BLOCK
    places = index * BLOCK + tl.arange(0, BLOCK)
    clear += plane * padded_blocks + index
    tokens, own_bias = order_biases(bias, bias_h, order, plane, places, count, biases + start, clear)
    v = gather_rows(locate_head(value, 0, value_h, value_n, plane, plane), tokens, own_bias > DEAD, SIZE, WIDTH)
    channels = tl.arange(0, WIDTH)
    mean_values += plane.to(tl.int64) * padded_blocks * SIZE
    if TILED:
        store_tiled(values + start * SIZE, index * BLOCK, v, SIZE, BLOCK_N)
        mean_values += index // BLOCK_N * (SIZE * BLOCK_N) + index % BLOCK_N + channels * BLOCK_N
    else:
        target = block_pointers(Head(values + start * SIZE, SIZE), index * BLOCK, BLOCK, 0, WIDTH)
        tl.store(target, v, mask=(channels < SIZE)[None, :])
        mean_values += index * SIZE + channels
    mean = tl.sum(v.to(tl.float32) * shares_in_block(own_bias)[:, None], 0)
    tl.store(mean_values, mean.to(v.dtype), mask=channels < SIZE)


@entry_point
def pack_key_blocks(
    key: tl.tensor,
    biases: tl.tensor,
    order: tl.tensor,
    statistics: tl.tensor,
    rows: tl.tensor,
    key_scales: tl.tensor,
    summaries: tl.tensor,
    summary_scales: tl.tensor,
    key_distances: tl.tensor,
    key_h: tl.int64,
    key_n: tl.int32,
    count: tl.int32,
    padded_blocks: tl.int32,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    STORED: tl.constexpr,
    STAGES: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    blocks = tl.cdiv(count, BLOCK)
    plane = tl.program_id(0) // blocks
    index = tl.program_id(0) % blocks
    first = index * BLOCK
    padded = blocks * BLOCK
    start = plane.to(tl.int64) * padded
    places = first + tl.arange(0, BLOCK)
    source = locate_head(key, 0, key_h, key_n, plane, plane)
    block = gather_slabs(source, order + plane.to(tl.int64) * count, first, count, SIZE, WIDTH)
    statistics += plane.to(tl.int64) * (3 * WIDTH)
    block = (block - load_channels(statistics, BLOCK, WIDTH)) * load_channels(statistics + WIDTH, BLOCK, WIDTH)
    bias = tl.load(biases + start + places)
    block = hadamard(tl.where((bias > DEAD)[None, :, None], block, 0.0), STAGES)
    peaks, largest, uneven = shared_peaks(row_peaks(block))
    store_int8(Head(rows + start * STORED, STORED), first, padded, block, peaks, STORED)
    scales = locate_scales(key_scales, plane, padded // BLOCK_N, BLOCK_N)
    tl.store(scales.per_key + places, peaks / 127.0)
    tiles = first // BLOCK_N + tl.arange(0, BLOCK // BLOCK_N)
    markers = (tiles | MINUS_ONE_BITS).to(tl.float32, bitcast=True)
    tl.store(scales.per_tile + tiles, tl.where(uneven, markers, largest / 127.0))

    shares = shares_in_block(bias)
    mean = tl.sum(block * shares[None, :, None], 1, keep_dims=True)
    store_summary(summaries, summary_scales, 2 * plane * padded_blocks + index, mean, 1 / 127.0, STORED)
    distances = tl.sum(tl.sum((block - mean) * (block - mean), 0), 1) * shares
    tl.store(key_distances + start + places, distances)
    farthest = tl.min(tl.where(distances == tl.max(distances, 0), tl.arange(0, BLOCK), BLOCK - 1), 0)
    is_scout = tl.arange(0, BLOCK) == farthest
    # The scout's row is already stored as INT8, and copying it is cheaper than picking it out of the block.
    tl.debug_barrier()
    channels = tl.arange(0, WIDTH)
    scout = tl.load(rows + (start + first + farthest) * STORED + channels, mask=channels < STORED)
    place = (2 * plane + 1) * padded_blocks + index
    tl.store(summaries + place.to(tl.int64) * STORED + channels, scout, mask=channels < STORED)
    tl.store(summary_scales + place, tl.sum(tl.where(is_scout, peaks, 0.0), 0) / 127.0)


def whole_blocks(count: int) -> int:
    return count + -count % BLOCK.value


def pack_queries(
    query: torch.Tensor, order: torch.Tensor, statistics: torch.Tensor, group: int, softmax_scale: float, launch: Launch
) -> PackedQueries:
    """`query` is [heads, N, D]. `order` may name only some of its rows."""
    heads, count = order.shape
    shape = int8_shape(query.shape[2])
    padded = whole_blocks(count)
    padded_blocks = whole_blocks(padded // BLOCK.value)
    packed = PackedQueries(
        query.new_empty((heads, padded, shape["STORED"]), dtype=torch.int8),
        statistics.new_empty((heads, padded)),
        query.new_empty((heads, padded_blocks, shape["STORED"]), dtype=torch.int8),
        statistics.new_empty((heads, padded_blocks)),
    )
    scalars = (*query.stride()[:2], order.stride(0), group, count, padded_blocks, softmax_scale)
    arguments = (query, order, statistics, *packed, *scalars)
    launch(pack_query_blocks, (heads * padded // BLOCK.value, 1, 1), arguments, shape, WARPS)
    return packed


def pack_keys(
    key: torch.Tensor,
    value: torch.Tensor,
    scaling: tuple[torch.Tensor, Storage] | None,
    bias: torch.Tensor | None,
    order: torch.Tensor,
    statistics: torch.Tensor,
    tile: Tile,
    launch: Launch,
) -> PackedKeys:
    """With `scaling`, V's scales and storage, the values are stored as `values.py` stores them."""
    heads, count, v_size = value.shape
    shape = int8_shape(key.shape[2])
    padded = whole_blocks(count)
    padded_blocks = whole_blocks(padded // BLOCK.value)
    packed = PackedKeys(
        key.new_empty((heads, padded, shape["STORED"]), dtype=torch.int8),
        statistics.new_empty(heads * padded // tile.block_n * (tile.block_n + SCALE_PADDING.value)),
        value.new_empty((heads, padded, v_size), dtype=scaling[1].dtype if scaling else None),
        statistics.new_empty((heads, padded)),
        order.new_empty((heads, padded_blocks)),
        key.new_empty((heads, 2 * padded_blocks, shape["STORED"]), dtype=torch.int8),
        statistics.new_zeros((heads, 2 * padded_blocks)),
        value.new_zeros((heads, padded_blocks, v_size), dtype=torch.float32 if scaling else None),
        (None, None),
        statistics.new_empty((heads, padded)),
    )
    grid = heads * padded // BLOCK.value, 1, 1
    targets = packed.values, packed.mean_values, packed.biases, packed.clear
    scalars = (*value.stride()[:2], 0 if bias is None else bias.stride(0), count, padded_blocks)
    sizes = {"SIZE": v_size, "WIDTH": triton.next_power_of_2(v_size)}
    if scaling:
        channel_scales, storage = scaling
        scales = new_scales(value, heads * padded // tile.block_n, tile.block_n)
        arguments = (value, bias, order, channel_scales, scales, *targets, *scalars)
        launch(pack_scaled_value_blocks, grid, arguments, {**sizes, **storage.constants()}, WARPS)
        (means,), mean_scales = scale_values(packed.mean_values[None], None, None, storage, launch)
        packed = packed._replace(mean_values=means, value_scales=(scales, mean_scales))
    else:
        layout = {**sizes, "TILED": tile.transposed_v, "BLOCK_N": tile.block_n}
        launch(pack_value_blocks, grid, (value, bias, order, *targets, *scalars), layout, WARPS)
    key_targets = packed.rows, packed.scales, packed.summaries, packed.summary_scales, packed.distances
    arguments = (key, packed.biases, order, statistics, *key_targets, *key.stride()[:2], count, padded_blocks)
    launch(pack_key_blocks, grid, arguments, {**shape, "BLOCK_N": tile.block_n}, WARPS)
    return packed
