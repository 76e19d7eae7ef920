"""The arithmetic of one tile of keys: its scores, and its share of the softmax's sums."""

from __future__ import annotations

from typing import NamedTuple

from ..launcher.dialect import tl, triton
from ..operands.narrow import INTERPRETED, in_operand_order, rounded_to
from ..operands.quantize import KeyScales, load_per_key_scales
from .keys import Keys
from .unsigned import unsigned_bytes, unsigned_dot

# An integer sum that starts at the bits of 1.5 · 2^23 is that float plus the sum, with no conversion.
ORIGIN = tl.constexpr(12582912.0)
ORIGIN_BITS = tl.constexpr(0x4B400000)
FP8_HEADROOM = tl.constexpr(8.0)  # Weights reach 2^8 and not 1, or FP8 would flush the small ones.
LEAST_PEAK_BITS = tl.constexpr(27 << 23)  # of 2^-100
NO_ANCHOR = tl.constexpr(-3.4e38)  # Below every score but finite, so that a fully masked row gives 0 and not NaN.


class Queries(NamedTuple):
    parts: tl.tuple  # [BLOCK_M, channels] each
    scale: tl.tensor  # per row: what turns a product into bits, which is softmax scale · log2(e) · Q's own scale
    zero: tl.tensor = None  # per row, where the spec has `held_start`: an int32 0 that the compiler cannot see


@triton.jit
def multiply_add(a: tl.tensor, b: tl.tensor, sums: tl.tensor, SPEC: tl.constexpr) -> tl.tensor:
    SUMS: tl.constexpr = sums.dtype
    if SPEC.threadwise_products:
        # Neighbouring lanes would read rows of K or V that all start in one bank of shared memory.
        # In the transposed product they read the same row.
        sums = tl.dot(b.T, a.T, sums.T, out_dtype=SUMS).T
    else:
        sums = tl.dot(a, b, sums, out_dtype=SUMS)
    return sums


@triton.jit
def finished(product: tl.tensor, SPEC: tl.constexpr) -> tl.tensor:
    """Emits nothing, but keeps a product from being put off past the next barrier, where it would hold its operands."""
    if SPEC.fenced_parts and not INTERPRETED:
        product = tl.inline_asm_elementwise("", "=v,0", [product], product.dtype, False, 1)
    return product


@triton.jit
def multiply_parts(q: tl.tuple, k: tl.tuple, sums: tl.tensor, SPEC: tl.constexpr) -> tl.tensor:
    for part in tl.static_range(len(q)):
        sums = multiply_add(q[part], k[part], sums, SPEC)
        if len(q) > 1:
            sums = finished(sums, SPEC)
    return sums


@triton.jit
def tile_scale(scales: KeyScales, tile: tl.tensor) -> tl.tensor:
    """What one unit of a tile's INT8 keys is worth."""
    return tl.full([], 1.0, tl.float32) if scales is None or len(scales) == 1 else tl.load(scales.per_tile + tile)


@triton.jit
def laid_out_like(scores: tl.tensor, bits_before_branch: tl.tensor) -> tl.tensor:
    # This changes no bit, and LLVM drops it. But Triton lays out both products alike only if it finds a path
    # from one to the other that avoids every branch.
    return (scores.to(tl.int32, bitcast=True) | ((bits_before_branch << 1) & 1)).to(tl.float32, bitcast=True)


@triton.jit
def start_bits(queries: Queries, BITS: tl.constexpr, SPEC: tl.constexpr) -> tl.tensor:
    bits = tl.full([SPEC.block_m, SPEC.block_n], BITS, tl.int32)
    return bits if queries.zero is None else bits | queries.zero[:, None]


@triton.jit
def raw_products(queries: Queries, k: tl.tuple, SPEC: tl.constexpr) -> tl.tuple:
    """Q·K in float32, and the origin that it is counted from."""
    if SPEC.int8_scores:
        start = start_bits(queries, 0 if SPEC.sums_from_zero else ORIGIN_BITS, SPEC)
        raw = multiply_parts(queries.parts, k, start, SPEC).to(tl.float32, bitcast=not SPEC.sums_from_zero)
    else:
        raw = multiply_parts(queries.parts, k, start_bits(queries, 0, SPEC).to(tl.float32, bitcast=True), SPEC)
    return raw, tl.full([], ORIGIN if SPEC.int8_scores and not SPEC.sums_from_zero else 0.0, tl.float32)


@triton.jit
def with_own_scales(
    raw: tl.tensor, origin: tl.tensor, scales: KeyScales, tile: tl.tensor, k_scale: tl.tensor, SPEC: tl.constexpr
) -> tl.tuple:
    """Keys of very different sizes were each given their own scale. Returns `raw`, `origin` and `k_scale` after it."""
    # Without a matrix unit, a thread has so few scores that a scale per key costs it less than the choice.
    ALWAYS_OWN: tl.constexpr = SPEC.threadwise_products or len(scales) == 1
    if ALWAYS_OWN or k_scale < 0:
        if ALWAYS_OWN:
            per_key_scales = tl.load(scales.per_key + tile * SPEC.block_n + tl.arange(0, SPEC.block_n))
        else:
            per_key_scales = load_per_key_scales(scales, k_scale, SPEC.block_n)
        if SPEC.threadwise_products:  # This rounds by under one unit of the integer product, and saves an addition.
            raw = tl.fma(raw, per_key_scales[None, :], -origin * per_key_scales[None, :])
        else:
            raw = (raw - origin) * per_key_scales[None, :]
        origin = tl.zeros([], tl.float32)
        k_scale = tl.full([], 1.0, tl.float32)
    return raw, origin, k_scale


@triton.jit
def tile_products(
    queries: Queries, k: tl.tuple, scales: KeyScales, tile: tl.tensor, k_scale: tl.tensor, SPEC: tl.constexpr
) -> tl.tuple:
    """Q·K as (raw, origin, factor). The scores, in bits, are (raw - origin) · factor, which one FMA can apply."""
    raw, origin = raw_products(queries, k, SPEC)
    factor = queries.scale
    if SPEC.int8_scores:
        scaled, origin, k_scale = with_own_scales(raw, origin, scales, tile, k_scale, SPEC)
        raw = laid_out_like(scaled, raw.to(tl.int32, bitcast=True))
        factor *= k_scale
    return raw, origin, factor


@triton.jit
def tile_scores(queries: Queries, k: tl.tuple, scales: KeyScales, tile: tl.tensor, SPEC: tl.constexpr) -> tl.tensor:
    raw, origin, factor = tile_products(queries, k, scales, tile, tile_scale(scales, tile), SPEC)
    return (raw - origin) * factor[:, None]


@triton.jit
def tile_row_max(raw: tl.tensor, origin: tl.tensor, factor: tl.tensor, bias: tl.tensor) -> tl.tensor:
    return (tl.max(raw, 1) - origin) * factor if bias is None else tl.max((raw - origin) * factor[:, None] + bias, 1)


@triton.jit
def add_product(acc: tl.tensor, rescale: tl.tensor, weights: tl.tensor, v: tl.tensor, SPEC: tl.constexpr) -> tl.tensor:
    if rescale is None:
        acc = multiply_add(weights, v, acc, SPEC)
    elif SPEC.short_fp8_sums:  # so each tile is summed apart, and joined in float32
        acc = tl.fma(acc, rescale[:, None], tl.dot(weights, v))
    else:
        acc = multiply_add(weights, v, acc * rescale[:, None], SPEC)
    return acc


@triton.jit
def shift_of(anchor: tl.tensor, SPEC: tl.constexpr) -> tl.tensor:
    """The score whose weight is 1."""
    return anchor - FP8_HEADROOM if SPEC.lifted_weights else anchor


@triton.jit
def fused_exponents(
    raw: tl.tensor, origin: tl.tensor, factor: tl.tensor, shift: tl.tensor, bias: tl.tensor, SPEC: tl.constexpr
) -> tl.tensor:
    """Each score less its row's shift, in one FMA."""
    if SPEC.int8_scores and not (SPEC.sums_from_zero or SPEC.threadwise_products):  # Else origin is 0.
        shift += origin * factor
    return tl.fma(raw, factor[:, None], -shift[:, None] if bias is None else bias - shift[:, None])


@triton.jit
def softmax_weights(row_sum: tl.tensor, rescale: tl.tensor, exponents: tl.tensor, SPEC: tl.constexpr) -> tl.tuple:
    """One tile's weights, and the row sum with them. `rescale` shrinks it first, or is None."""
    weights = tl.exp2(exponents)
    if rescale is not None:
        row_sum *= rescale[:, None] if SPEC.row_sum_columns else rescale
    counted = weights
    if SPEC.slow_rounding and SPEC.value_type.is_bf16():  # as `accumulate` will cut them
        counted = (weights.to(tl.int32, bitcast=True) & -0x10000).to(tl.float32, bitcast=True)
    return weights, row_sum + in_parts(counted, SPEC)


@triton.jit
def in_parts(weights: tl.tensor, SPEC: tl.constexpr) -> tl.tensor:
    """A tile's weights, added up to the shape of the row sum."""
    if SPEC.row_sum_columns == 0:
        weights = tl.sum(weights, 1)
    elif SPEC.row_sum_columns < SPEC.block_n:
        weights = tl.sum(weights.reshape(SPEC.block_m, SPEC.block_n // SPEC.row_sum_columns, SPEC.row_sum_columns), 1)
    return weights


@triton.jit
def in_operand_registers(weights: tl.tensor) -> tl.tensor:
    """`in_operand_order`, with each four keys in neighbouring registers. Splitting and joining emits nothing."""
    HEIGHT: tl.constexpr = weights.shape[0]
    KEYS: tl.constexpr = weights.shape[1]
    even, odd = weights.reshape(HEIGHT, KEYS // 16, 2, 4, 2).permute(0, 1, 3, 2, 4).split()
    first, third = even.split()
    second, fourth = odd.split()
    return tl.join(tl.join(first, third), tl.join(second, fourth)).reshape(HEIGHT, KEYS)


@triton.jit
def rounded_weights(weights: tl.tensor, SPEC: tl.constexpr) -> tl.tensor:
    """As P·V's first operand."""
    if SPEC.unsigned_weights:
        weights = unsigned_bytes(in_operand_registers(weights))
    elif SPEC.value_type.is_int():  # They are subnormal in fp16, whose bits then count them in units of 2^-24.
        weights = weights.to(tl.float16).to(tl.int16, bitcast=True).to(tl.int8)
    elif SPEC.slow_rounding and SPEC.value_type.is_bf16():  # Cutting is as accurate, if the row sum is cut alike.
        weights = (weights.to(tl.int32, bitcast=True) >> 16).to(tl.int16).to(tl.bfloat16, bitcast=True)
    elif SPEC.slow_rounding and SPEC.value_type.is_fp8():  # Weights are in range, so moving bits will do.
        bits = (weights * 2.0**-120).to(tl.int32, bitcast=True)
        weights = ((bits + (1 << 19)) >> 20).to(tl.int8).to(SPEC.value_type, bitcast=True)
    else:
        weights = rounded_to(weights, SPEC.value_type)
    return in_operand_order(weights) if SPEC.reordered_keys and SPEC.value_type.is_fp8() else weights


@triton.jit
def tile_product(rounded: tl.tensor, v: tl.tensor, SPEC: tl.constexpr) -> tl.tensor:
    """One tile's P·V in the spec's `sum_type` and `product_unit`."""
    start = tl.zeros([SPEC.block_m, v.shape[1]], SPEC.sum_type)
    return unsigned_dot(rounded, v, start) if SPEC.unsigned_weights else multiply_add(rounded, v, start, SPEC)


@triton.jit
def accumulate_scaled(
    acc: tl.tuple,
    rescale: tl.tensor,
    weights: tl.tensor,
    v: tl.tuple,
    scales: KeyScales,
    tile: tl.tensor,
    SPEC: tl.constexpr,
) -> tl.tuple:
    """`accumulate` for a V with scales. It suits any weights, and is slower than `tile_sums.add_tile`."""
    weights *= tl.exp2(tl.load(scales.per_key + tile * SPEC.block_n + tl.arange(0, SPEC.block_n)))[None, :]
    # A key with NaN or inf in its V has an infinite scale. Compared as integers, its weight is never dropped.
    row_max = tl.maximum(tl.max(weights.to(tl.uint32, bitcast=True), 1), LEAST_PEAK_BITS).to(tl.uint32)
    unit = row_max.to(tl.float32, bitcast=True) * 2.0**-SPEC.top_weight_bits
    rounded = rounded_weights(weights * (1.0 / unit)[:, None], SPEC)
    summed: tl.tuple = ()
    for part in tl.static_range(len(acc)):
        product = tile_product(rounded, v[part], SPEC).to(tl.float32) * (unit * SPEC.product_unit)[:, None]
        summed += (tl.fma(acc[part], rescale[:, None], product),)
    return summed


@triton.jit
def add_weighted(
    acc: tl.tuple, rescale: tl.tensor, weights: tl.tensor, v: tl.tuple, keys: Keys, tile: tl.tensor, SPEC: tl.constexpr
) -> tl.tuple:
    """Add one tile's weighted values in the spec's precision."""
    if SPEC.tile_sums:
        acc = accumulate_scaled(acc, rescale, weights, v, keys.value_scales, tile, SPEC)
    else:
        acc = accumulate(acc, rescale, weights, v, SPEC)
    return acc


@triton.jit
def accumulate(acc: tl.tuple, rescale: tl.tensor, weights: tl.tensor, v: tl.tuple, SPEC: tl.constexpr) -> tl.tuple:
    """Add one tile's weighted values, after shrinking the sums by `rescale` unless that is None."""
    weights = rounded_weights(weights, SPEC)
    summed: tl.tuple = ()
    for part in tl.static_range(len(acc)):
        product = add_product(acc[part], rescale, weights, v[part], SPEC)
        summed += (finished(product, SPEC) if part + 1 < len(acc) else product,)
    return summed


@triton.jit
def raise_anchor(anchor: tl.tensor, tile_row_max: tl.tensor) -> tl.tuple:
    """The online softmax: the new anchor, and what the sums so far must shrink by."""
    raised = tl.maximum(anchor, tile_row_max)
    return raised, tl.exp2(anchor - raised)


@triton.jit
def empty_sums(SPEC: tl.constexpr) -> tl.tuple:
    """(acc, row_sum, anchor): the weighted values in parts, the weights, and the score whose weight is 1."""
    acc: tl.tuple = (tl.zeros([SPEC.block_m, SPEC.v_main], tl.float32),)
    if SPEC.v_tail:
        acc += (tl.zeros([SPEC.block_m, SPEC.v_tail], tl.float32),)
    row_sum = tl.zeros([SPEC.block_m, SPEC.row_sum_columns] if SPEC.row_sum_columns else [SPEC.block_m], tl.float32)
    return acc, row_sum, tl.full([SPEC.block_m], NO_ANCHOR, tl.float32)


@triton.jit
def empty_rows(held: tl.tuple, row_sum: tl.tensor, anchor: tl.tensor, rows: tl.tensor) -> tl.tuple:
    emptied: tl.tuple = ()
    for part in tl.static_range(len(held)):
        emptied += (tl.where(rows[:, None], 0.0, held[part]),)
    row_sum = tl.where(rows[:, None] if len(row_sum.shape) == 2 else rows, 0.0, row_sum)
    return emptied, row_sum, tl.where(rows, NO_ANCHOR, anchor)


@triton.jit
def reduce_row_sum(row_sum: tl.tensor) -> tl.tensor:
    return tl.sum(row_sum, 1) if len(row_sum.shape) == 2 else row_sum


@triton.jit
def over_rows(values: tl.tensor, REDUCE: tl.constexpr, SPEC: tl.constexpr) -> tl.tensor:
    """Reduces an int32 per row to one for the program."""
    # Triton 3.6 crashes where a result from tensor memory is reduced to a scalar, so there it keeps a dimension.
    result = REDUCE(values[None, :], 1).item() if SPEC.tensor_memory else REDUCE(values, 0)
    return agreed(result, SPEC)


@triton.jit
def agreed(number: tl.tensor, SPEC: tl.constexpr) -> tl.tensor:
    """Tells the compiler that an int32 is the same in all threads."""
    return read_first_lane(number) if SPEC.first_lane and not INTERPRETED else number


@tl.core.extern
def read_first_lane(number: tl.tensor, _semantic: object = None) -> tl.tensor:
    """By LLVM's intrinsic, since inline assembly would not get the waits that RDNA4 and CDNA need."""
    intrinsic = {(tl.int32,): ("llvm.amdgcn.readfirstlane.i32", tl.int32)}
    return tl.core.extern_elementwise("", "", [number], intrinsic, is_pure=True, _semantic=_semantic)


@triton.jit
def not_finite(block: tl.tensor) -> tl.tensor:
    """Per row: NaN if it holds a NaN or an inf, else 0."""
    return tl.sum(block * 0.0, 1)
