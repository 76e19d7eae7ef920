"""One tile of the precisions that sum each tile's P·V apart, in INT32 or fp16, and join it in float32.

A row's weights are scaled by their own largest in the tile, so a far, faint tile keeps all its bits. The sums are held
in that same unit, and one FMA both rescales them and adds the tile.

The row sum is of the weights before rounding. Summing the rounded ones is 6% faster, and costs a clip 11 dB.
"""

from __future__ import annotations

from typing import NamedTuple

from ..launcher.dialect import tl, triton
from ..operands.quantize import load_per_key_scales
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
    raw_products,
    reduce_row_sum,
    rounded_weights,
    tile_product,
    tile_scale,
    with_own_scales,
)

DEEPEST_DROP = tl.constexpr(60.0)  # bits. A tile further below a row's heaviest adds nothing, and would overflow it.
LARGEST_SHIFT = tl.constexpr(2.0**20)  # Beyond it, an FMA's rounding would show in the weights.
SHIFT_ROUNDING = tl.constexpr(2.0**-22)


class TileSums(NamedTuple):
    acc: tl.tuple
    row_sum: tl.tensor
    anchor: tl.tensor  # the last tile's largest weight times V's scale, in bits
    highest: tl.tensor  # of all those


@triton.jit
def empty_tile_sums(SPEC: tl.constexpr) -> TileSums:
    acc, row_sum, anchor = empty_sums(SPEC)
    return TileSums(acc, row_sum, anchor, anchor)


@triton.jit
def scales_of(keys: Keys, tile: tl.tensor) -> tl.tuple:
    """K's scale, and V's in bits. Each is a negative marker if the tile's keys have their own."""
    return tile_scale(keys.scales, tile), tl.load(keys.value_scales.per_tile + tile)


@triton.jit
def add_tile(
    sums: TileSums, queries: Queries, keys: Keys, tile: tl.tensor, scales: tl.tuple, seen: tl.tensor, SPEC: tl.constexpr
) -> TileSums:
    """A tile with no bias, for the rows that have `seen`; None is all. Scores too large make the row sum NaN."""
    acc, row_sum, last_anchor, highest = sums
    k_scale, v_scale_bits = scales
    raw, origin = raw_products(queries, load_clear_keys(keys, tile, SPEC), SPEC)
    bits = raw.to(tl.int32, bitcast=True)
    factor = queries.scale * k_scale
    share = tl.exp2(-v_scale_bits) + tl.zeros_like(factor)  # The weights carry V's scales; the row sum must not.
    peak = tl.max(raw, 1)  # Before the rare branch, it runs beside the product.
    if tl.minimum(k_scale, v_scale_bits) < 0:
        if SPEC.int8_scores:
            raw, origin, k_scale = with_own_scales(raw, origin, keys.scales, tile, k_scale, SPEC)
            factor = queries.scale * k_scale
        if v_scale_bits < 0:
            own_bits = load_per_key_scales(keys.value_scales, v_scale_bits, SPEC.block_n)[None, :]
            raw = (raw - origin) * factor[:, None] + own_bits
            weighted = tl.exp2(raw - tl.max(raw, 1, keep_dims=True))
            share = tl.sum(weighted * tl.exp2(-own_bits), 1) / tl.sum(weighted, 1)
            origin, factor, v_scale_bits = tl.zeros_like(origin), tl.full(factor.shape, 1.0, tl.float32), 0.0
        peak = tl.max(raw, 1)
    raw = laid_out_like(raw, bits)

    anchor = tl.maximum((peak - origin) * factor + v_scale_bits, highest - DEEPEST_DROP)
    if seen is not None:
        anchor = tl.where(seen, anchor, last_anchor)
    rescale = tl.exp2(last_anchor - anchor)
    # The shift errs upwards by more than its rounding, or the largest INT8 weight could wrap round.
    size = tl.abs(anchor) + origin * factor
    margin = tl.where(size < LARGEST_SHIFT, size * SHIFT_ROUNDING, float("nan"))
    shift = (anchor - v_scale_bits + margin - SPEC.top_weight_bits) + origin * factor
    if seen is not None:
        shift = tl.where(seen, shift, float("inf"))
    weights = tl.exp2(tl.fma(raw, factor[:, None], -shift[:, None]))

    counted = in_parts(weights, SPEC)
    row_sum = (
        row_sum * rescale[:, None] + counted * share[:, None]
        if SPEC.row_sum_columns
        else row_sum * rescale + counted * share
    )
    rounded = rounded_weights(weights, SPEC)
    v = load_clear_values(keys, tile, SPEC)
    products: tl.tuple = ()
    for part in tl.static_range(len(acc)):
        products += (tile_product(rounded, v[part], SPEC),)
    joined: tl.tuple = ()
    for part in tl.static_range(len(acc)):
        joined += (tl.fma(acc[part], rescale[:, None], products[part].to(tl.float32)),)
    return TileSums(joined, row_sum, anchor, tl.maximum(highest, anchor))


@triton.jit
def settled(sums: TileSums, SPEC: tl.constexpr) -> tl.tuple:
    """The sums as the other loops hold them, under an anchor that brings the row sum near 1, and whether they failed.

    If any row is not finite, all are empty.
    """
    acc, row_sum, anchor, _ = sums
    reduced_sum = reduce_row_sum(row_sum)
    exponent = tl.where(reduced_sum > 0, (reduced_sum.to(tl.int32, bitcast=True) >> 23) - 127, 0).to(tl.float32)
    share = tl.exp2(-exponent)
    scaled: tl.tuple = ()
    for part in tl.static_range(len(acc)):
        scaled += (acc[part] * (share * SPEC.product_unit)[:, None],)
    row_sum *= share[:, None] if SPEC.row_sum_columns else share
    anchor = tl.where(reduced_sum > 0, anchor + (exponent - SPEC.top_weight_bits), NO_ANCHOR)
    failed = over_rows((reduced_sum * 0.0 + not_finite(acc[0]) != 0).to(tl.int32), tl.max, SPEC) != 0
    return empty_rows(scaled, row_sum, anchor, tl.full([SPEC.block_m], True, tl.int1) & failed), failed
