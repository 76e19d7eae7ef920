"""The two products of a wide head, each a kernel whose programs own BLOCK_M × SPAN sums and take DEPTH at a time.

The weights pass from one to the other through memory. A weight costs at least a thousand operations to make and use,
so its four bytes of traffic cost less than computing the scores again for each share of V's channels.
"""

from __future__ import annotations

from .. import WIDE_SPAN
from ..common.softmax import NO_ANCHOR, multiply_add, not_finite
from ..launcher.dialect import tl, triton
from ..launcher.launch import entry_point
from ..masking.masks import LOG2_E
from ..operands.addressing import Head, block_pointers, load_block

SPAN = tl.constexpr(WIDE_SPAN)
# A span whose peak is further below its row's, in bits, counts as if it were this far. No sum can then overflow.
WIDEST_GAP = tl.constexpr(56.0)


@triton.jit
def rows_of(matrix: tl.tensor, stride: tl.tensor, first_channel: tl.tensor) -> Head:
    # Rounding changes nothing, but lets the compiler see that rows are 16-byte aligned.
    return Head(matrix + first_channel // 16 * 16, stride // 8 * 8)


@entry_point
def weigh_keys(
    query: tl.tensor,
    key: tl.tensor,
    scales: tl.tensor,
    weights: tl.tensor,
    peaks: tl.tensor,
    query_n: tl.int32,
    key_n: tl.int32,
    query_count: tl.int32,
    key_count: tl.int32,
    size: tl.int32,
    softmax_scale: tl.float32,
    SPEC: tl.constexpr,
) -> None:
    """Write one block of queries' weights on one span of keys, and each row's peak and sum there."""
    ROWS: tl.constexpr = SPEC.block_m
    spans = tl.cdiv(key_count, SPAN)
    first_query = tl.program_id(0) // spans * ROWS
    first_key = tl.program_id(0) % spans * SPAN
    has_query = first_query + tl.arange(0, ROWS) < query_count
    has_key = first_key + tl.arange(0, SPAN) < key_count

    scores = tl.zeros([ROWS, SPAN], tl.float32)
    for start in range(0, size, SPEC.depth):
        channel = tl.cast(start, tl.int32)
        q = load_block(rows_of(query, query_n, channel), first_query, has_query, ROWS, 0, SPEC.depth, SPEC.depth)
        k = load_block(rows_of(key, key_n, channel), first_key, has_key, SPAN, 0, SPEC.depth, SPEC.depth, FLIP=True)
        scores = multiply_add(q, k, scores, SPEC)
    factor = softmax_scale * LOG2_E
    if scales is not None:
        factor *= tl.load(scales) * tl.load(scales + 1)

    scores = tl.where(has_key[None, :], scores * factor, float("-inf"))
    peak = tl.maximum(tl.max(scores, 1), NO_ANCHOR)
    rounded = tl.exp2(scores - peak[:, None]).to(weights.dtype.element_ty)
    own = tl.program_id(0) * ROWS
    tl.store(block_pointers(Head(weights, SPAN), own, ROWS, 0, SPAN), rounded)
    tl.store(peaks + 2 * own + tl.arange(0, ROWS), peak)
    tl.store(peaks + 2 * own + ROWS + tl.arange(0, ROWS), tl.sum(rounded.to(tl.float32), 1))


@entry_point
def add_values(
    weights: tl.tensor,
    peaks: tl.tensor,
    value: tl.tensor,
    scales: tl.tensor,
    carried: tl.tensor,
    carried_peaks: tl.tensor,
    out: tl.tensor,
    lse: tl.tensor,
    overflow: tl.tensor,
    value_stride: tl.int32,
    out_n: tl.int32,
    query_count: tl.int32,
    key_count: tl.int32,
    size: tl.int32,
    resumes: tl.int32,
    ends: tl.int32,
    SPEC: tl.constexpr,
) -> None:
    """Add these keys to one block of queries' sums, in one span of channels. Unless it `ends`, they are carried."""
    ROWS: tl.constexpr = SPEC.block_m
    block = tl.program_id(0) // (size // SPAN)
    first_channel = tl.program_id(0) % (size // SPAN) * SPAN
    rows = tl.arange(0, ROWS)
    own = tl.program_id(0) * ROWS
    carried_peaks += 2 * own + rows

    sums = tl.zeros([ROWS, SPAN], tl.float32)
    top = tl.full([ROWS], NO_ANCHOR, tl.float32)
    row_sum = tl.zeros([ROWS], tl.float32)
    if resumes != 0:
        sums = tl.load(block_pointers(Head(carried, SPAN), own, ROWS, 0, SPAN))
        top = tl.load(carried_peaks)
        row_sum = tl.load(carried_peaks + ROWS)

    # The sums are kept in units of the current span's peak, `gap` bits below `top`, so its weights need no scaling.
    gap = tl.zeros([ROWS], tl.float32)
    for start in range(0, key_count, SPEC.depth):
        first_key = tl.cast(start, tl.int32)
        place = (block * tl.cdiv(key_count, SPAN) + first_key // SPAN) * ROWS
        if first_key % SPAN == 0:
            peak = tl.load(peaks + 2 * place + rows)
            new_top = tl.maximum(top, peak)
            new_gap = tl.minimum(new_top - peak, WIDEST_GAP)
            change = tl.exp2((top - new_top) + (new_gap - gap))
            top, gap = new_top, new_gap
            row_sum = row_sum * change + tl.load(peaks + 2 * place + ROWS + rows)
            sums *= change[:, None]
        p = load_block(rows_of(weights, SPAN, first_key % SPAN), place, None, ROWS, 0, SPEC.depth, SPEC.depth)
        v = load_channels(value, value_stride, first_key, first_channel, key_count, SPEC)
        sums = multiply_add(p, v, sums, SPEC)

    if ends == 0:
        tl.debug_barrier()  # Several warps may hold a row, and all must read before one writes.
        tl.store(block_pointers(Head(carried, SPAN), own, ROWS, 0, SPAN), sums * tl.exp2(-gap)[:, None])
        tl.store(carried_peaks, top)
        tl.store(carried_peaks + ROWS, row_sum * tl.exp2(-gap))
    else:
        exists = block * ROWS + rows < query_count
        result = sums * (1.0 / row_sum)[:, None]
        if scales is not None:
            result *= tl.load(scales + 2)
        result = result.to(out.dtype.element_ty)
        tl.store(
            block_pointers(rows_of(out, out_n, first_channel), block * ROWS, ROWS, 0, SPAN), result, exists[:, None]
        )
        if lse is not None:
            tl.store(
                lse + block * ROWS + rows, (top + (tl.log2(row_sum) - gap)) / LOG2_E, exists & (first_channel == 0)
            )
        tl.store(overflow + rows * 0, 1, mask=exists & (not_finite(result.to(tl.float32)) != 0))


@triton.jit
def load_channels(
    value: tl.tensor,
    stride: tl.tensor,
    first_key: tl.tensor,
    first_channel: tl.tensor,
    key_count: tl.tensor,
    SPEC: tl.constexpr,
) -> tl.tensor:
    """[DEPTH, SPAN] of V, with zeros past the last key."""
    if SPEC.transposed_v:  # which holds those zeros
        v = load_block(rows_of(value, stride, first_key), first_channel, None, SPAN, 0, SPEC.depth, SPEC.depth, True)
    else:
        has_key = first_key + tl.arange(0, SPEC.depth) < key_count
        v = load_block(rows_of(value, stride, first_channel), first_key, has_key, SPEC.depth, 0, SPAN, SPAN)
    return v
