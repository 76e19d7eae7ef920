"""One tile of the precisions that sum each tile's P·V apart, in INT32 or fp16, and join it in float32.

A row's weights are scaled by their own largest in the tile, so a far, faint tile keeps all its bits. The sums are held
in that same unit, and one FMA both rescales them and adds the tile.

Joining a tile late, or without a conversion, measured no faster. A total of the rounded weights is 6% faster,
and costs a clip 11 dB.
"""

from __future__ import annotations

from typing import NamedTuple

from ..launcher.dialect import tl, triton
from ..operands.quantize import load_own_steps
from .keys import Keys, load_clear_keys, load_clear_values
from .softmax import (
    NO_ANCHOR,
    Queries,
    empty_rows,
    empty_sums,
    in_parts,
    laid_out_like,
    not_finite,
    over_rows,
    rounded_weights,
    row_totals,
    tile_product,
    tile_products,
    tile_step,
)

DEEPEST_DROP = tl.constexpr(60.0)  # bits. A tile further below a row's heaviest adds nothing, and would overflow it.
LARGEST_SHIFT = tl.constexpr(2.0**20)  # Beyond it, an FMA's rounding would show in the weights.
SHIFT_ROUNDING = tl.constexpr(2.0**-22)


class TileSums(NamedTuple):
    acc: tl.tuple
    total: tl.tensor
    anchor: tl.tensor  # the last tile's largest weight times V's step, in bits
    highest: tl.tensor  # of all those


@triton.jit
def empty_tile_sums(FORM: tl.constexpr) -> TileSums:
    acc, total, anchor = empty_sums(FORM)
    return TileSums(acc, total, anchor, anchor)


@triton.jit
def steps_of(keys: Keys, tile: tl.tensor) -> tl.tuple:
    """K's step, and V's in bits. Each is a negative marker if the tile's keys have their own."""
    return tile_step(keys.steps, tile), tl.load(keys.value_steps.per_tile + tile)


@triton.jit
def add_tile(
    sums: TileSums, queries: Queries, keys: Keys, tile: tl.tensor, steps: tl.tuple, seen: tl.tensor, FORM: tl.constexpr
) -> TileSums:
    """A tile with no bias, for the rows that have `seen`; None is all. Scores too large make the total NaN."""
    acc, total, last_anchor, highest = sums
    key_step, step_bits = steps
    raw, origin, factor = tile_products(queries, load_clear_keys(keys, tile, FORM), keys.steps, tile, key_step, FORM)
    bits = raw.to(tl.int32, bitcast=True)
    share = tl.exp2(-step_bits) + tl.zeros_like(factor)  # The weights carry V's steps, which the total must not.
    if step_bits < 0:
        own_bits = load_own_steps(keys.value_steps, step_bits, FORM.block_n)[None, :]
        raw = (raw - origin) * factor[:, None] + own_bits
        stepped = tl.exp2(raw - tl.max(raw, 1, keep_dims=True))
        share = tl.sum(stepped * tl.exp2(-own_bits), 1) / tl.sum(stepped, 1)
        origin, factor, step_bits = tl.zeros_like(origin), tl.full(factor.shape, 1.0, tl.float32), 0.0
    raw = laid_out_like(raw, bits)

    anchor = tl.maximum((tl.max(raw, 1) - origin) * factor + step_bits, highest - DEEPEST_DROP)
    if seen is not None:
        anchor = tl.where(seen, anchor, last_anchor)
    decay = tl.exp2(last_anchor - anchor)
    # The shift errs upwards by more than its rounding, or the largest INT8 weight could wrap round.
    size = tl.abs(anchor) + origin * factor
    margin = tl.where(size < LARGEST_SHIFT, size * SHIFT_ROUNDING, float("nan"))
    shift = (anchor - step_bits + margin - FORM.top_weight_bits) + origin * factor
    if seen is not None:
        shift = tl.where(seen, shift, float("inf"))
    weights = tl.exp2(tl.fma(raw, factor[:, None], -shift[:, None]))

    counted = in_parts(weights, FORM)
    total = total * decay[:, None] + counted * share[:, None] if FORM.total_columns else total * decay + counted * share
    rounded = rounded_weights(weights, FORM)
    v = load_clear_values(keys, tile, FORM)
    products: tl.tuple = ()
    for part in tl.static_range(len(acc)):
        products += (tile_product(rounded, v[part], FORM),)
    joined: tl.tuple = ()
    for part in tl.static_range(len(acc)):
        joined += (tl.fma(acc[part], decay[:, None], products[part].to(tl.float32)),)
    return TileSums(joined, total, anchor, tl.maximum(highest, anchor))


@triton.jit
def settled(sums: TileSums, FORM: tl.constexpr) -> tl.tuple:
    """The sums as the other loops hold them, under an anchor that brings the total near 1, and whether they failed.

    If any row is not finite, all are empty.
    """
    acc, total, anchor, _ = sums
    totals = row_totals(total)
    exponent = tl.where(totals > 0, (totals.to(tl.int32, bitcast=True) >> 23) - 127, 0).to(tl.float32)
    share = tl.exp2(-exponent)
    scaled: tl.tuple = ()
    for part in tl.static_range(len(acc)):
        scaled += (acc[part] * (share * FORM.product_unit)[:, None],)
    total *= share[:, None] if FORM.total_columns else share
    anchor = tl.where(totals > 0, anchor + (exponent - FORM.top_weight_bits), NO_ANCHOR)
    failed = over_rows((totals * 0.0 + not_finite(acc[0]) != 0).to(tl.int32), tl.max, FORM) != 0
    return empty_rows(scaled, total, anchor, tl.full([FORM.block_m], True, tl.int1) & failed), failed
