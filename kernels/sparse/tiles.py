"""What the kernels that multiply packed operands share."""

from __future__ import annotations

import operator
from typing import Any, NamedTuple

from ...system.gpu import Gpu
from ..common.keys import Keys, load_clear_keys, load_clear_values
from ..common.softmax import (
    Queries,
    accumulate,
    add_weighted,
    raise_anchor,
    softmax_weights,
    tile_products,
    tile_scale,
    tile_scores,
)
from ..common.specialization import Spec, launch_options
from ..configs.tile import Tile
from ..launcher.dialect import tl, triton
from ..launcher.launch import Launch
from ..launcher.watchdog import launch_shares
from ..operands.addressing import Head, load_parts
from ..operands.quantize import PerKeyScales, locate_scales
from .grouping import BLOCK, gather_rows


class Launcher(NamedTuple):
    """Starts kernels that take blocks of rows through some keys, in launches short enough for Windows."""

    spec: Spec
    tile: Tile
    gpu: Gpu
    launch: Launch

    def __call__(self, kernel: Any, programs: int, keys: int, arguments: tuple[Any, ...]) -> None:
        flops = 2 * BLOCK.value * keys * (operator.index(self.spec.k_size) + operator.index(self.spec.v_size))
        options = launch_options(self.tile, self.gpu)
        for first, count in launch_shares(programs, flops, self.gpu):
            self.launch(kernel, (count, 1, 1), (*arguments, first), {"SPEC": self.spec}, options)


@triton.jit
def load_queries(rows: tl.tensor, scales: tl.tensor, block: tl.tensor, SPEC: tl.constexpr) -> tl.tuple:
    """The first two fields of `Queries`. `block` counts through all heads."""
    first = block.to(tl.int64) * BLOCK
    parts = load_parts(Head(rows, SPEC.k_size), first, None, BLOCK, SPEC.k_size, SPEC.k_main, SPEC.k_tail)
    return parts, tl.load(scales + first + tl.arange(0, BLOCK))


@triton.jit
def gather_parts(head: Head, picks: tl.tensor, SPEC: tl.constexpr) -> tl.tuple:
    """Some INT8 rows, in the parts that a product takes."""
    every = picks >= 0
    parts: tl.tuple = (gather_rows(head, picks, every, SPEC.k_size, SPEC.k_main),)
    if SPEC.k_tail:
        tail = Head(head.start + SPEC.k_main, SPEC.k_size)
        parts += (gather_rows(tail, picks, every, SPEC.k_size - SPEC.k_main, SPEC.k_tail),)
    return parts


@triton.jit
def locate_keys(
    rows: tl.tensor, scales: tl.tensor, values: tl.tensor, plane: tl.tensor, blocks: tl.tensor, SPEC: tl.constexpr
) -> tl.tuple:
    """The first three fields of `Keys`. Triton 3.6 cannot return a tuple that holds None."""
    first = plane.to(tl.int64) * blocks * BLOCK
    k_head, v_head = Head(rows + first * SPEC.k_size, SPEC.k_size), Head(values + first * SPEC.v_size, SPEC.v_size)
    return k_head, v_head, locate_scales(scales, plane, blocks * (BLOCK // SPEC.block_n), SPEC.block_n)


@triton.jit
def locate_means(
    summaries: tl.tensor, scales: tl.tensor, values: tl.tensor, plane: tl.tensor, width: tl.tensor, SPEC: tl.constexpr
) -> tl.tuple:
    """The same for the blocks' means, as if they were keys. The scouts follow them, `width` rows on."""
    first = plane.to(tl.int64) * width
    k_head = Head(summaries + 2 * first * SPEC.k_size, SPEC.k_size)
    return k_head, Head(values + first * SPEC.v_size, SPEC.v_size), PerKeyScales(scales + 2 * first)


@triton.jit
def table_width(blocks: tl.tensor) -> tl.tensor:
    return tl.cdiv(blocks, BLOCK) * BLOCK


@triton.jit
def columns_of(tile: tl.tensor, SPEC: tl.constexpr) -> tl.tensor:
    return tile * SPEC.block_n + tl.arange(0, SPEC.block_n)


@triton.jit
def scores_of(queries: Queries, keys: Keys, tile: tl.tensor, SPEC: tl.constexpr) -> tl.tensor:
    return tile_scores(queries, load_clear_keys(keys, tile, SPEC), keys.scales, tile, SPEC)


@triton.jit
def add_biased_tile(
    sums: tl.tuple, queries: Queries, keys: Keys, tile: tl.tensor, bias: tl.tensor, SPEC: tl.constexpr
) -> tl.tuple:
    acc, row_sum, anchor = sums
    k = load_clear_keys(keys, tile, SPEC)
    if not SPEC.scarce_registers:  # as in the dense kernel, V must not reuse K's shared memory
        v = load_clear_values(keys, tile, SPEC)
    scores = tile_scores(queries, k, keys.scales, tile, SPEC) + bias
    anchor, rescale = raise_anchor(anchor, tl.max(scores, 1))
    if SPEC.scarce_registers:
        v = load_clear_values(keys, tile, SPEC)
    weights, row_sum = softmax_weights(row_sum, rescale, scores - anchor[:, None], SPEC)
    return add_weighted(acc, rescale, weights, v, keys, tile, SPEC), row_sum, anchor


@triton.jit
def add_clear_tile(
    sums: tl.tuple,
    queries: Queries,
    keys: Keys,
    tile: tl.tensor,
    seen: tl.tensor,
    ONLINE: tl.constexpr,
    SPEC: tl.constexpr,
) -> tl.tuple:
    """A tile with no bias, for the rows that have `seen`; None is all. Only ONLINE moves the anchor."""
    acc, row_sum, anchor = sums
    k_scale = tile_scale(keys.scales, tile)
    raw, origin, factor = tile_products(queries, load_clear_keys(keys, tile, SPEC), keys.scales, tile, k_scale, SPEC)
    rescale = None
    if ONLINE:
        row_max = (tl.max(raw, 1) - origin) * factor
        anchor, rescale = raise_anchor(anchor, row_max if seen is None else tl.where(seen, row_max, anchor))
    shift = anchor + origin * factor
    if seen is not None:
        shift = tl.where(seen, shift, float("inf"))
    v = load_clear_values(keys, tile, SPEC)
    weights, row_sum = softmax_weights(row_sum, rescale, raw * factor[:, None] - shift[:, None], SPEC)
    return accumulate(acc, rescale, weights, v, SPEC), row_sum, anchor


@triton.jit
def add_mass(row_max: tl.tensor, row_sum: tl.tensor, scores: tl.tensor) -> tl.tuple:
    """The online softmax without values. The mass so far, in bits, is row_max + log2(row_sum)."""
    row_max, rescale = raise_anchor(row_max, tl.max(scores, 1))
    return row_max, row_sum * rescale + tl.sum(tl.exp2(scores - row_max[:, None]), 1)
