"""The arithmetic of one tile of keys: its scores, and its share of the softmax's sums."""

from __future__ import annotations

from typing import NamedTuple

from ..launcher.dialect import tl, triton
from ..operands.narrow import INTERPRETED, in_operand_order, rounded_to
from ..operands.quantize import Steps, load_own_steps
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
    scale: tl.tensor  # per row: what turns a product into bits
    zero: tl.tensor = None  # per row, where the form has `held_start`: an int32 0 that the compiler cannot see


@triton.jit
def multiply_add(a: tl.tensor, b: tl.tensor, sums: tl.tensor, FORM: tl.constexpr) -> tl.tensor:
    SUMS: tl.constexpr = sums.dtype
    if FORM.threadwise_products:
        # Neighbouring lanes would read rows of K or V that all start in one bank of shared memory.
        # In the transposed product they read the same row.
        sums = tl.dot(b.T, a.T, sums.T, out_dtype=SUMS).T
    else:
        sums = tl.dot(a, b, sums, out_dtype=SUMS)
    return sums


@triton.jit
def finished(product: tl.tensor, FORM: tl.constexpr) -> tl.tensor:
    """Emits nothing, but keeps a product from being put off past the next barrier, where it would hold its operands."""
    if FORM.fenced_parts and not INTERPRETED:
        product = tl.inline_asm_elementwise("", "=v,0", [product], product.dtype, False, 1)
    return product


@triton.jit
def multiply_parts(q: tl.tuple, k: tl.tuple, sums: tl.tensor, FORM: tl.constexpr) -> tl.tensor:
    for part in tl.static_range(len(q)):
        sums = multiply_add(q[part], k[part], sums, FORM)
        if len(q) > 1:
            sums = finished(sums, FORM)
    return sums


@triton.jit
def tile_step(steps: Steps, tile: tl.tensor) -> tl.tensor:
    """What one unit of a tile's INT8 keys is worth."""
    return tl.full([], 1.0, tl.float32) if steps is None or len(steps) == 1 else tl.load(steps.per_tile + tile)


@triton.jit
def laid_out_like(scores: tl.tensor, bits_before_branch: tl.tensor) -> tl.tensor:
    # This changes no bit, and LLVM drops it. But Triton lays out both products alike only if it finds a path
    # from one to the other that avoids every branch.
    return (scores.to(tl.int32, bitcast=True) | ((bits_before_branch << 1) & 1)).to(tl.float32, bitcast=True)


@triton.jit
def start_bits(queries: Queries, BITS: tl.constexpr, FORM: tl.constexpr) -> tl.tensor:
    bits = tl.full([FORM.block_m, FORM.block_n], BITS, tl.int32)
    return bits if queries.zero is None else bits | queries.zero[:, None]


@triton.jit
def tile_products(
    queries: Queries, k: tl.tuple, steps: Steps, tile: tl.tensor, step: tl.tensor, FORM: tl.constexpr
) -> tl.tuple:
    """Q·K as (raw, origin, factor). The scores, in bits, are (raw - origin) · factor, which one FMA can apply."""
    if FORM.int8_scores:
        start = start_bits(queries, 0 if FORM.sums_from_zero else ORIGIN_BITS, FORM)
        sums = multiply_parts(queries.parts, k, start, FORM)
        raw = sums.to(tl.float32, bitcast=not FORM.sums_from_zero)
        origin = tl.full([], 0.0 if FORM.sums_from_zero else ORIGIN, tl.float32)
        # Keys of very different sizes were each given their own step. Without a matrix unit, a thread has so few
        # scores that a step per key costs it less than the choice.
        ALWAYS_OWN: tl.constexpr = FORM.threadwise_products or len(steps) == 1
        if ALWAYS_OWN or step < 0:
            if ALWAYS_OWN:
                own_steps = tl.load(steps.per_key + tile * FORM.block_n + tl.arange(0, FORM.block_n))
            else:
                own_steps = load_own_steps(steps, step, FORM.block_n)
            if FORM.threadwise_products:  # This rounds by under one unit of the integer product, and saves an addition.
                raw = tl.fma(raw, own_steps[None, :], -origin * own_steps[None, :])
            else:
                raw = (raw - origin) * own_steps[None, :]
            origin = tl.zeros([], tl.float32)
            step = tl.full([], 1.0, tl.float32)
        raw = laid_out_like(raw, sums)
        factor = queries.scale * step
    else:
        raw = multiply_parts(queries.parts, k, start_bits(queries, 0, FORM).to(tl.float32, bitcast=True), FORM)
        origin = tl.zeros([], tl.float32)
        factor = queries.scale
    return raw, origin, factor


@triton.jit
def tile_scores(queries: Queries, k: tl.tuple, steps: Steps, tile: tl.tensor, FORM: tl.constexpr) -> tl.tensor:
    raw, origin, factor = tile_products(queries, k, steps, tile, tile_step(steps, tile), FORM)
    return (raw - origin) * factor[:, None]


@triton.jit
def tile_peak(raw: tl.tensor, origin: tl.tensor, factor: tl.tensor, bias: tl.tensor) -> tl.tensor:
    return (tl.max(raw, 1) - origin) * factor if bias is None else tl.max((raw - origin) * factor[:, None] + bias, 1)


@triton.jit
def add_product(acc: tl.tensor, decay: tl.tensor, weights: tl.tensor, v: tl.tensor, FORM: tl.constexpr) -> tl.tensor:
    if decay is None:
        acc = multiply_add(weights, v, acc, FORM)
    elif FORM.short_fp8_sums:  # so each tile is summed apart, and joined in float32
        acc = tl.fma(acc, decay[:, None], tl.dot(weights, v))
    else:
        acc = multiply_add(weights, v, acc * decay[:, None], FORM)
    return acc


@triton.jit
def shift_of(anchor: tl.tensor, FORM: tl.constexpr) -> tl.tensor:
    """The score whose weight is 1."""
    return anchor - FP8_HEADROOM if FORM.lifted_weights else anchor


@triton.jit
def fused_exponents(
    raw: tl.tensor, origin: tl.tensor, factor: tl.tensor, shift: tl.tensor, bias: tl.tensor, FORM: tl.constexpr
) -> tl.tensor:
    """Each score less its row's shift, in one FMA."""
    if FORM.int8_scores and not (FORM.sums_from_zero or FORM.threadwise_products):  # Else origin is 0.
        shift += origin * factor
    return tl.fma(raw, factor[:, None], -shift[:, None] if bias is None else bias - shift[:, None])


@triton.jit
def weigh(total: tl.tensor, decay: tl.tensor, exponents: tl.tensor, FORM: tl.constexpr) -> tl.tuple:
    """One tile's weights, and the total with them. `decay` shrinks it first, or is None."""
    weights = tl.exp2(exponents)
    if decay is not None:
        total *= decay[:, None] if FORM.total_columns else decay
    counted = weights
    if FORM.slow_rounding and FORM.value_type.is_bf16():  # as `accumulate` will cut them
        counted = (weights.to(tl.int32, bitcast=True) & -0x10000).to(tl.float32, bitcast=True)
    return weights, total + in_parts(counted, FORM)


@triton.jit
def in_parts(weights: tl.tensor, FORM: tl.constexpr) -> tl.tensor:
    """A tile's weights, added up to the shape of the total."""
    if FORM.total_columns == 0:
        weights = tl.sum(weights, 1)
    elif FORM.total_columns < FORM.block_n:
        weights = tl.sum(weights.reshape(FORM.block_m, FORM.block_n // FORM.total_columns, FORM.total_columns), 1)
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
def rounded_weights(weights: tl.tensor, FORM: tl.constexpr) -> tl.tensor:
    """As P·V's first operand."""
    if FORM.unsigned_weights:
        weights = unsigned_bytes(in_operand_registers(weights))
    elif FORM.value_type.is_int():  # They are subnormal in fp16, whose bits then count them in units of 2^-24.
        weights = weights.to(tl.float16).to(tl.int16, bitcast=True).to(tl.int8)
    elif FORM.slow_rounding and FORM.value_type.is_bf16():  # Cutting is as accurate, if the total is cut alike.
        weights = (weights.to(tl.int32, bitcast=True) >> 16).to(tl.int16).to(tl.bfloat16, bitcast=True)
    elif FORM.slow_rounding and FORM.value_type.is_fp8():  # Weights are in range, so moving bits will do.
        bits = (weights * 2.0**-120).to(tl.int32, bitcast=True)
        weights = ((bits + (1 << 19)) >> 20).to(tl.int8).to(FORM.value_type, bitcast=True)
    else:
        weights = rounded_to(weights, FORM.value_type)
    return in_operand_order(weights) if FORM.reordered_keys and FORM.value_type.is_fp8() else weights


@triton.jit
def tile_product(rounded: tl.tensor, v: tl.tensor, FORM: tl.constexpr) -> tl.tensor:
    """One tile's P·V in the form's `sum_type` and `product_unit`."""
    start = tl.zeros([FORM.block_m, v.shape[1]], FORM.sum_type)
    return unsigned_dot(rounded, v, start) if FORM.unsigned_weights else multiply_add(rounded, v, start, FORM)


@triton.jit
def accumulate_stepped(
    acc: tl.tuple, decay: tl.tensor, weights: tl.tensor, v: tl.tuple, steps: Steps, tile: tl.tensor, FORM: tl.constexpr
) -> tl.tuple:
    """`accumulate` for a V with steps. It suits any weights, and is slower than `tile_sums.add_tile`."""
    weights *= tl.exp2(tl.load(steps.per_key + tile * FORM.block_n + tl.arange(0, FORM.block_n)))[None, :]
    # A key with NaN or inf in its V has an infinite step. Compared as integers, its weight is never dropped.
    peak = tl.maximum(tl.max(weights.to(tl.uint32, bitcast=True), 1), LEAST_PEAK_BITS).to(tl.uint32)
    unit = peak.to(tl.float32, bitcast=True) * 2.0**-FORM.top_weight_bits
    rounded = rounded_weights(weights * (1.0 / unit)[:, None], FORM)
    summed: tl.tuple = ()
    for part in tl.static_range(len(acc)):
        product = tile_product(rounded, v[part], FORM).to(tl.float32) * (unit * FORM.product_unit)[:, None]
        summed += (tl.fma(acc[part], decay[:, None], product),)
    return summed


@triton.jit
def add_weighted(
    acc: tl.tuple, decay: tl.tensor, weights: tl.tensor, v: tl.tuple, keys: Keys, tile: tl.tensor, FORM: tl.constexpr
) -> tl.tuple:
    """Add one tile's weighted values in the form's precision."""
    if FORM.tile_sums:
        acc = accumulate_stepped(acc, decay, weights, v, keys.value_steps, tile, FORM)
    else:
        acc = accumulate(acc, decay, weights, v, FORM)
    return acc


@triton.jit
def accumulate(acc: tl.tuple, decay: tl.tensor, weights: tl.tensor, v: tl.tuple, FORM: tl.constexpr) -> tl.tuple:
    """Add one tile's weighted values, after shrinking the sums by `decay` unless that is None."""
    weights = rounded_weights(weights, FORM)
    summed: tl.tuple = ()
    for part in tl.static_range(len(acc)):
        product = add_product(acc[part], decay, weights, v[part], FORM)
        summed += (finished(product, FORM) if part + 1 < len(acc) else product,)
    return summed


@triton.jit
def raise_anchor(anchor: tl.tensor, tile_peak: tl.tensor) -> tl.tuple:
    """The online softmax: the new anchor, and what the sums so far must shrink by."""
    raised = tl.maximum(anchor, tile_peak)
    return raised, tl.exp2(anchor - raised)


@triton.jit
def empty_sums(FORM: tl.constexpr) -> tl.tuple:
    """(acc, total, anchor): the weighted values in parts, the weights, and the score whose weight is 1."""
    acc: tl.tuple = (tl.zeros([FORM.block_m, FORM.v_main], tl.float32),)
    if FORM.v_tail:
        acc += (tl.zeros([FORM.block_m, FORM.v_tail], tl.float32),)
    total = tl.zeros([FORM.block_m, FORM.total_columns] if FORM.total_columns else [FORM.block_m], tl.float32)
    return acc, total, tl.full([FORM.block_m], NO_ANCHOR, tl.float32)


@triton.jit
def empty_rows(held: tl.tuple, total: tl.tensor, anchor: tl.tensor, rows: tl.tensor) -> tl.tuple:
    emptied: tl.tuple = ()
    for part in tl.static_range(len(held)):
        emptied += (tl.where(rows[:, None], 0.0, held[part]),)
    total = tl.where(rows[:, None] if len(total.shape) == 2 else rows, 0.0, total)
    return emptied, total, tl.where(rows, NO_ANCHOR, anchor)


@triton.jit
def row_totals(total: tl.tensor) -> tl.tensor:
    return tl.sum(total, 1) if len(total.shape) == 2 else total


@triton.jit
def over_rows(values: tl.tensor, REDUCE: tl.constexpr, FORM: tl.constexpr) -> tl.tensor:
    """Reduces an int32 per row to one for the program."""
    # Triton 3.6 crashes where a result from tensor memory is reduced to a scalar, so there it keeps a dimension.
    result = REDUCE(values[None, :], 1).item() if FORM.tensor_memory else REDUCE(values, 0)
    return agreed(result, FORM)


@triton.jit
def agreed(number: tl.tensor, FORM: tl.constexpr) -> tl.tensor:
    """Tells the compiler that an int32 is the same in all threads."""
    return read_first_lane(number) if FORM.first_lane and not INTERPRETED else number


@tl.core.extern
def read_first_lane(number: tl.tensor, _semantic: object = None) -> tl.tensor:
    """By LLVM's intrinsic, since inline assembly would not get the waits that RDNA4 and CDNA need."""
    intrinsic = {(tl.int32,): ("llvm.amdgcn.readfirstlane.i32", tl.int32)}
    return tl.core.extern_elementwise("", "", [number], intrinsic, is_pure=True, _semantic=_semantic)


@triton.jit
def not_finite(block: tl.tensor) -> tl.tensor:
    """Per row: NaN if it holds a NaN or an inf, else 0."""
    return tl.sum(block * 0.0, 1)
