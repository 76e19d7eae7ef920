"""The arithmetic of one tile of keys: its scores, and its share of the softmax's sums."""

from __future__ import annotations

import triton
import triton.language as tl
from triton.language.target_info import current_target, is_hip

from .narrow import in_operand_order, rounded_to
from .quantize import load_own_steps

# An integer sum that starts at the bits of 1.5 · 2^23 is that float plus the sum, with no conversion.
ORIGIN = tl.constexpr(12582912.0)
ORIGIN_BITS = tl.constexpr(0x4B400000)


@triton.constexpr_function
def is_rdna2() -> bool:
    """There a thread multiplies a few queries by a few keys on its own, and a row of scores spans the warps."""
    target = current_target()
    return target is not None and str(target.arch).startswith("gfx10")


@triton.constexpr_function
def has_tensor_memory() -> bool:
    target = current_target()
    return target is not None and target.backend == "cuda" and 100 <= target.arch < 120


@triton.jit
def multiply_add(a: tl.tensor, b: tl.tensor, sums: tl.tensor) -> tl.tensor:
    # On RDNA2, neighbouring lanes would read rows of K or V that all start in one bank of shared memory.
    # In the transposed product they read the same row.
    SUMS: tl.constexpr = sums.dtype
    return tl.dot(b.T, a.T, sums.T, out_dtype=SUMS).T if is_rdna2() else tl.dot(a, b, sums, out_dtype=SUMS)


@triton.jit
def tile_step(steps: tl.tuple, tile: tl.tensor) -> tl.tensor:
    """What one unit of a tile's INT8 keys is worth."""
    return tl.full([], 1.0, tl.float32) if steps is None else tl.load(steps[1] + tile)


@triton.jit
def tile_products(
    q: tl.tuple, k: tl.tuple, row_scale: tl.tensor, steps: tl.tuple, tile: tl.tensor, step: tl.tensor
) -> tl.tuple:
    """Q·K as (raw, origin, factor). The scores, in bits, are (raw - origin) · factor, which one FMA can apply."""
    BLOCK_M: tl.constexpr = q[0].shape[0]
    BLOCK_N: tl.constexpr = k[0].shape[1]
    if q[0].dtype == tl.int8:
        sums = tl.full([BLOCK_M, BLOCK_N], ORIGIN_BITS, tl.int32)
        for part in tl.static_range(len(q)):
            sums = multiply_add(q[part], k[part], sums)
        raw = sums.to(tl.float32, bitcast=True)
        origin = tl.full([], ORIGIN, tl.float32)
        # Keys of very different sizes were each given their own step. An RDNA2 thread has so few scores that
        # a step per key costs it less than the choice.
        if is_rdna2() or step < 0:
            if is_rdna2():
                own_steps = tl.load(steps[0] + tile * BLOCK_N + tl.arange(0, BLOCK_N))
            else:
                own_steps = load_own_steps(steps, step, BLOCK_N)
            raw = (raw - origin) * own_steps[None, :]
            origin = tl.zeros([], tl.float32)
            step = tl.full([], 1.0, tl.float32)
        # This changes no bit, and LLVM drops it. But Triton lays out both products alike only if it finds a path
        # from one to the other that avoids the branch.
        raw = (raw.to(tl.int32, bitcast=True) | ((sums << 1) & 1)).to(tl.float32, bitcast=True)
        factor = row_scale * step
    else:
        raw = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
        for part in tl.static_range(len(q)):
            raw = multiply_add(q[part], k[part], raw)
        origin = tl.zeros([], tl.float32)
        factor = row_scale
    return raw, origin, factor


@triton.jit
def add_product(acc: tl.tensor, decay: tl.tensor, weights: tl.tensor, v: tl.tensor) -> tl.tensor:
    if decay is None:
        acc = multiply_add(weights, v, acc)
    elif v.dtype.is_fp8() and not is_hip():
        # Hopper adds FP8 products in few bits, so each tile is summed apart and joined in float32.
        acc = tl.fma(acc, decay[:, None], tl.dot(weights, v))
    else:
        acc = multiply_add(weights, v, acc * decay[:, None])
    return acc


@triton.jit
def weigh(total: tl.tensor, decay: tl.tensor, exponents: tl.tensor, DTYPE: tl.constexpr) -> tl.tuple:
    """One tile's weights, to be multiplied as DTYPE, and the total with them. `decay` shrinks it first, or is None."""
    PER_COLUMN: tl.constexpr = len(total.shape) == 2
    weights = tl.exp2(exponents)
    if decay is not None:
        total *= decay[:, None] if PER_COLUMN else decay
    counted = weights
    if is_hip() and DTYPE.is_bf16():  # as `accumulate` will cut them
        counted = (weights.to(tl.int32, bitcast=True) & -0x10000).to(tl.float32, bitcast=True)
    return weights, total + (counted if PER_COLUMN else tl.sum(counted, 1))


@triton.jit
def accumulate(acc: tl.tuple, decay: tl.tensor, weights: tl.tensor, v: tl.tuple, REORDER: tl.constexpr) -> tl.tuple:
    """Add one tile's weighted values, after shrinking the sums by `decay` unless that is None."""
    if is_hip() and v[0].dtype == tl.bfloat16:
        # A Radeon takes five instructions to round to bf16. Cutting is as accurate if the total is cut alike.
        weights = (weights.to(tl.int32, bitcast=True) >> 16).to(tl.int16).to(tl.bfloat16, bitcast=True)
    elif is_hip() and v[0].dtype.is_fp8():
        # Triton's own cast takes some forty instructions there. Weights are in range, so moving bits will do.
        bits = (weights * 2.0**-120).to(tl.int32, bitcast=True)
        weights = ((bits + (1 << 19)) >> 20).to(tl.int8).to(v[0].dtype, bitcast=True)
    else:
        weights = rounded_to(weights, v[0].dtype)
    if REORDER:
        weights = in_operand_order(weights)
    summed: tl.tuple = (add_product(acc[0], decay, weights, v[0]),)
    if len(acc) == 2:
        summed = (summed[0], add_product(acc[1], decay, weights, v[1]))
    return summed


@triton.jit
def raise_anchor(anchor: tl.tensor, tile_peak: tl.tensor) -> tl.tuple:
    """The online softmax: the new anchor, and what the sums so far must shrink by."""
    raised = tl.maximum(anchor, tile_peak)
    return raised, tl.exp2(anchor - raised)


@triton.jit
def empty_sums(BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, MAIN: tl.constexpr, TAIL: tl.constexpr) -> tl.tuple:
    acc: tl.tuple = (tl.zeros([BLOCK_M, MAIN], tl.float32),)
    if TAIL:
        acc = (acc[0], tl.zeros([BLOCK_M, TAIL], tl.float32))
    # Where a row of scores spans the warps, summing it takes four barriers. So each column keeps its own total.
    PER_COLUMN: tl.constexpr = is_rdna2() or (BLOCK_N == 16 and not is_hip())
    total = tl.zeros([BLOCK_M, BLOCK_N] if PER_COLUMN else [BLOCK_M], tl.float32)
    # The anchor starts below every score but stays finite, so that a fully masked row gives 0 and not NaN.
    return acc, total, tl.full([BLOCK_M], -3.4e38, tl.float32)


@triton.jit
def row_totals(total: tl.tensor) -> tl.tensor:
    return tl.sum(total, 1) if len(total.shape) == 2 else total


@triton.jit
def over_rows(values: tl.tensor, REDUCE: tl.constexpr) -> tl.tensor:
    # Triton 3.6 crashes where a result from tensor memory is reduced to a scalar, so there it keeps a dimension.
    return REDUCE(values[None, :], 1).item() if has_tensor_memory() else REDUCE(values, 0)


@triton.jit
def not_finite(block: tl.tensor) -> tl.tensor:
    """Per row: NaN if it holds a NaN or an inf, else 0."""
    return tl.sum(block * 0.0, 1)
