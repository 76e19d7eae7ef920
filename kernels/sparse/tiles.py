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
    tile_products,
    tile_scores,
    tile_step,
    weigh,
)
from ..common.specialization import Form, launch_options
from ..configs.tile import Tile
from ..launcher.dialect import tl, triton
from ..launcher.launch import Launch
from ..launcher.watchdog import launch_shares
from ..operands.addressing import Head, load_parts
from ..operands.quantize import OwnSteps, locate_steps
from .grouping import BLOCK, gather_rows


class Launcher(NamedTuple):
    """Starts kernels that take blocks of rows through some keys, in launches short enough for Windows."""

    form: Form
    tile: Tile
    gpu: Gpu
    launch: Launch

    def __call__(self, kernel: Any, programs: int, keys: int, arguments: tuple[Any, ...]) -> None:
        flops = 2 * BLOCK.value * keys * (operator.index(self.form.k_size) + operator.index(self.form.v_size))
        options = launch_options(self.tile, self.gpu)
        for first, count in launch_shares(programs, flops, self.gpu):
            self.launch(kernel, (count, 1, 1), (*arguments, first), {"FORM": self.form}, options)


@triton.jit
def load_queries(rows: tl.tensor, steps: tl.tensor, block: tl.tensor, FORM: tl.constexpr) -> tl.tuple:
    """The first two fields of `Queries`. `block` counts through all heads."""
    first = block.to(tl.int64) * BLOCK
    parts = load_parts(Head(rows, FORM.k_size), first, None, BLOCK, FORM.k_size, FORM.k_main, FORM.k_tail)
    return parts, tl.load(steps + first + tl.arange(0, BLOCK))


@triton.jit
def gather_parts(head: Head, picks: tl.tensor, FORM: tl.constexpr) -> tl.tuple:
    """Some INT8 rows, in the parts that a product takes."""
    every = picks >= 0
    parts: tl.tuple = (gather_rows(head, picks, every, FORM.k_size, FORM.k_main),)
    if FORM.k_tail:
        tail = Head(head.start + FORM.k_main, FORM.k_size)
        parts += (gather_rows(tail, picks, every, FORM.k_size - FORM.k_main, FORM.k_tail),)
    return parts


@triton.jit
def locate_keys(
    rows: tl.tensor, steps: tl.tensor, values: tl.tensor, plane: tl.tensor, blocks: tl.tensor, FORM: tl.constexpr
) -> tl.tuple:
    """The first three fields of `Keys`. Triton 3.6 cannot return a tuple that holds None."""
    first = plane.to(tl.int64) * blocks * BLOCK
    k_head, v_head = Head(rows + first * FORM.k_size, FORM.k_size), Head(values + first * FORM.v_size, FORM.v_size)
    return k_head, v_head, locate_steps(steps, plane, blocks * (BLOCK // FORM.block_n), FORM.block_n)


@triton.jit
def locate_means(
    summaries: tl.tensor, steps: tl.tensor, values: tl.tensor, plane: tl.tensor, width: tl.tensor, FORM: tl.constexpr
) -> tl.tuple:
    """The same for the blocks' means, as if they were keys. The scouts follow them, `width` rows on."""
    first = plane.to(tl.int64) * width
    k_head = Head(summaries + 2 * first * FORM.k_size, FORM.k_size)
    return k_head, Head(values + first * FORM.v_size, FORM.v_size), OwnSteps(steps + 2 * first)


@triton.jit
def table_width(blocks: tl.tensor) -> tl.tensor:
    return tl.cdiv(blocks, BLOCK) * BLOCK


@triton.jit
def columns_of(tile: tl.tensor, FORM: tl.constexpr) -> tl.tensor:
    return tile * FORM.block_n + tl.arange(0, FORM.block_n)


@triton.jit
def scores_of(queries: Queries, keys: Keys, tile: tl.tensor, FORM: tl.constexpr) -> tl.tensor:
    return tile_scores(queries, load_clear_keys(keys, tile, FORM), keys.steps, tile, FORM)


@triton.jit
def add_biased_tile(
    sums: tl.tuple, queries: Queries, keys: Keys, tile: tl.tensor, bias: tl.tensor, FORM: tl.constexpr
) -> tl.tuple:
    acc, total, anchor = sums
    k = load_clear_keys(keys, tile, FORM)
    if not FORM.scarce_registers:  # as in the dense kernel, V must not reuse K's shared memory
        v = load_clear_values(keys, tile, FORM)
    scores = tile_scores(queries, k, keys.steps, tile, FORM) + bias
    anchor, decay = raise_anchor(anchor, tl.max(scores, 1))
    if FORM.scarce_registers:
        v = load_clear_values(keys, tile, FORM)
    weights, total = weigh(total, decay, scores - anchor[:, None], FORM)
    return add_weighted(acc, decay, weights, v, keys, tile, FORM), total, anchor


@triton.jit
def add_clear_tile(
    sums: tl.tuple,
    queries: Queries,
    keys: Keys,
    tile: tl.tensor,
    seen: tl.tensor,
    ONLINE: tl.constexpr,
    FORM: tl.constexpr,
) -> tl.tuple:
    """A tile with no bias, for the rows that have `seen`; None is all. Only ONLINE moves the anchor."""
    acc, total, anchor = sums
    step = tile_step(keys.steps, tile)
    raw, origin, factor = tile_products(queries, load_clear_keys(keys, tile, FORM), keys.steps, tile, step, FORM)
    decay = None
    if ONLINE:
        peak = (tl.max(raw, 1) - origin) * factor
        anchor, decay = raise_anchor(anchor, peak if seen is None else tl.where(seen, peak, anchor))
    shift = anchor + origin * factor
    if seen is not None:
        shift = tl.where(seen, shift, float("inf"))
    v = load_clear_values(keys, tile, FORM)
    weights, total = weigh(total, decay, raw * factor[:, None] - shift[:, None], FORM)
    return accumulate(acc, decay, weights, v, FORM), total, anchor


@triton.jit
def add_mass(peak: tl.tensor, total: tl.tensor, scores: tl.tensor) -> tl.tuple:
    """The online softmax without values. The mass so far, in bits, is peak + log2(total)."""
    peak, decay = raise_anchor(peak, tl.max(scores, 1))
    return peak, total * decay + tl.sum(tl.exp2(scores - peak[:, None]), 1)
