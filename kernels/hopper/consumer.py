"""A consumer warpgroup, which sums one block of queries.

A consumer's time is one chain of products and softmax. So it tends its barriers while its own products run.
"""

from __future__ import annotations

from typing import NamedTuple

from ..masking.masks import LOG2_E
from ..operands.quantize import KeyScales, locate_scales
from .dialect import gl, gluon, hopper, store_block
from .jobs import CONSUMERS, ROWS, JobCoords, Jobs, Sizes, end_of_jobs, locate_job, plan_visits, visited_tile
from .pipeline import Masking, Operands, Shared, as_matrix, at, await_full, contents, load_addends, release
from .softmax import Sums, add_tile, beside, declare_ballot, empty_sums, in_threads, laid_out, product_layout


class Scales(NamedTuple):
    softmax: gl.tensor
    query_scales: gl.tensor  # These two are None unless Q and K are INT8.
    key_scales: gl.tensor


class Reports(NamedTuple):
    lse: gl.tensor
    overflow: gl.tensor
    watched: gl.tensor


@gluon.jit
def consume(
    operands: Operands,
    shared: Shared,
    masking: Masking,
    jobs: Jobs,
    sizes: Sizes,
    scales: Scales,
    reports: Reports,
    CONSUMER: gl.constexpr,
    BIASED: gl.constexpr,
) -> None:
    BLOCK_N: gl.constexpr = operands.key.block_shape[2]
    INT8: gl.constexpr = scales.key_scales is not None
    PRESET: gl.constexpr = BIASED and not INT8  # Q·K starts from the biases, which saves adding them.
    declare_ballot(CONSUMER)
    turn = 0
    for job in range(gl.program_id(0), end_of_jobs(CONSUMER, jobs), gl.num_programs(0)):
        coords = locate_job(job, jobs, sizes)
        visits = plan_visits(masking.schedules, coords, sizes.key_count, BLOCK_N)
        row_scale = gl.full([ROWS], LOG2_E, gl.float32, gl.SliceLayout(1, product_layout(BLOCK_N))) * scales.softmax
        if INT8:
            rows, exists = own_rows(coords, sizes, row_scale, CONSUMER)
            row_scale *= gl.load(scales.query_scales + rows, exists, 0.0)
            k_scales = locate_scales(scales.key_scales, coords.plane // sizes.group, visits.tile_count, BLOCK_N)
            tile = visited_tile(masking.schedules, 0, visits)
            k_scale = gl.load(k_scales.per_tile + tile)
        query_turn = job // gl.num_programs(0) * CONSUMERS + CONSUMER
        await_full(shared.k, turn)
        await_full(shared.q, query_turn)
        sums = empty_sums(BLOCK_N, operands.value.block_shape[3])
        gl.assume(visits.count > 0)
        for visit in range(visits.count):
            is_last = visit + 1 == visits.count
            addends = at(shared.addends, turn)
            biases = load_addends(addends) if PRESET else None
            products = multiply_keys(contents(shared.q, query_turn), contents(shared.k, turn), biases)
            release(shared.v, turn - 1, visit > 0)
            await_full(shared.v, turn)
            raw = hopper.warpgroup_mma_wait(0, deps=[products])
            release(shared.k, turn)
            if is_last:
                release(shared.q, query_turn)

            if INT8:
                masked = BIASED or visit >= visits.clear
                raw, tops, factor = int8_scores(raw, row_scale, k_scales, tile, k_scale, addends, masked)
            else:
                if not BIASED and visit >= visits.clear:
                    raw += load_addends(addends)
                tops, factor = in_threads(raw, gl.max), row_scale
            # One call for all kinds of tile. Given two, CUDA 12.8's ptxas can work out V's address in only one.
            acc, row_sum, anchor = add_tile(sums, raw, tops, factor, contents(shared.v, turn), CONSUMER)
            if INT8:
                tile = visited_tile(masking.schedules, gl.where(is_last, visit, visit + 1), visits)
                k_scale = gl.load(k_scales.per_tile + tile)
            await_full(shared.k, turn + 1, not is_last)
            sums = Sums(hopper.warpgroup_mma_wait(0, deps=[acc]), row_sum, anchor)
            turn += 1
        release(shared.v, turn - 1)
        store_results(sums, operands.out, shared.results.index(CONSUMER), coords, sizes, scales, reports, CONSUMER)
    hopper.tma.store_wait(0)


@gluon.jit
def own_rows(coords: JobCoords, sizes: Sizes, like: gl.tensor, CONSUMER: gl.constexpr) -> gl.tuple:
    """The consumer's places in a B,H,N tensor, and which of them exist."""
    rows = coords.first_query + CONSUMER * ROWS + gl.arange(0, ROWS, like.type.layout)
    return coords.plane.to(gl.int64) * sizes.query_count + rows, rows < sizes.query_count


@gluon.jit
def multiply_keys(q: gl.shared_memory_descriptor, k: gl.shared_memory_descriptor, biases: gl.tensor) -> gl.tensor:
    """Leaves the product running. `biases` may be None."""
    KEYS: gl.constexpr = k.shape[0]
    INT8: gl.constexpr = k.dtype.is_int()
    start = gl.zeros([ROWS, KEYS], gl.int32 if INT8 else gl.float32, product_layout(KEYS, 32 if INT8 else 16))
    if biases is not None:
        start = gl.broadcast(biases, start)[0]
    return hopper.warpgroup_mma(q, k.permute((1, 0)), start, use_acc=biases is not None, is_async=True)


@gluon.jit
def int8_scores(
    products: gl.tensor,
    row_scale: gl.tensor,
    k_scales: KeyScales,
    tile: gl.tensor,
    k_scale: gl.tensor,
    addends: gl.shared_memory_descriptor,
    masked: gl.tensor,
) -> gl.tuple:
    """(raw, tops, factor), as `add_tile` takes them. A negative `k_scale` says that each key has its own."""
    KEYS: gl.constexpr = products.shape[1]
    factor = row_scale * k_scale
    if masked or k_scale < 0:
        # LLVM would move a plain conversion ahead of the branch, where both forms would take registers.
        converted = gl.inline_asm_elementwise("cvt.rn.f32.s32 $0, $1;", "=f,r", [products], gl.float32, False, 1)
        raw = gl.convert_layout(converted, product_layout(KEYS), assert_trivial=True)
        if k_scale < 0:
            keys = tile * KEYS + gl.arange(0, KEYS, gl.SliceLayout(0, product_layout(KEYS)))
            raw *= gl.load(k_scales.per_key + keys)[None, :]
            factor = row_scale
        if masked:  # The factor goes first: it may be 0, which would turn -inf into NaN.
            raw = gl.fma(raw, factor[:, None], load_addends(addends))
            factor = gl.full_like(factor, 1.0)
        tops = in_threads(raw, gl.max)
    else:
        raw = gl.convert_layout(products.to(gl.float32), product_layout(KEYS), assert_trivial=True)
        # Hopper compares three integers at a time, but only two floats.
        tops = in_threads(products, gl.max).to(gl.float32)
    return raw, tops, factor


@gluon.jit
def store_results(
    sums: Sums,
    out: hopper.tma.tensor_descriptor,
    staging: gl.shared_memory_descriptor,
    coords: JobCoords,
    sizes: Sizes,
    scales: Scales,
    reports: Reports,
    CONSUMER: gl.constexpr,
) -> None:
    acc, row_sum, anchor = sums
    row_sum = laid_out(gl.sum(row_sum, 1), anchor)
    result = acc * beside(1.0 / gl.where(row_sum == 0, 1.0, row_sum), acc)
    hopper.tma.store_wait(0)
    as_matrix(staging).store(result.to(out.dtype))
    hopper.fence_async_shared()
    store_block(out, [coords.batch, coords.head, coords.first_query + CONSUMER * ROWS, 0], staging)

    rows, exists = own_rows(coords, sizes, anchor, CONSUMER)
    if out.dtype.is_fp16():
        result = result.to(gl.float16).to(gl.float32)
    spoiled = laid_out(gl.sum(result * 0.0, 1), anchor) != 0
    gl.store(reports.overflow + rows * 0, 1, spoiled & exists & (reports.watched != 0))
    if reports.lse is not None:
        lse = (anchor + gl.log2(row_sum)) / LOG2_E
        if scales.key_scales is not None:  # INT8's K lost its mean, and quantising left Q · mean here.
            lse += gl.load(reports.lse + rows, exists, 0.0) * scales.softmax
        gl.store(reports.lse + rows, lse, exists)
