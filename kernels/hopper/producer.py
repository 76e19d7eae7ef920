"""The producer, whose warps fill the rings by TMA."""

from __future__ import annotations

from ..operands.addressing import Head, live_keys, locate_head
from .dialect import gl, gluon, hopper, load_rows, thread_barrier
from .jobs import CONSUMERS, ROWS, Jobs, Sizes, end_of_jobs, locate_job, plan_visits, visited_tile
from .pipeline import Masking, Operands, Ring, Shared, at, await_free, contents, fill, read_addends, release


@gluon.jit
def produce(
    operands: Operands,
    shared: Shared,
    masking: Masking,
    jobs: Jobs,
    sizes: Sizes,
    bias_unit: gl.tensor,
    BIASED: gl.constexpr,
) -> None:
    BLOCK_N: gl.constexpr = operands.key.block_shape[2]
    turn = 0
    for job in range(gl.program_id(0), jobs.count, gl.num_programs(0)):
        coords = locate_job(job, jobs, sizes)
        key_head = coords.head // sizes.group
        visits = plan_visits(masking.schedules, coords, sizes.key_count, BLOCK_N)
        for visit in range(visits.count):
            first_key = visited_tile(masking.schedules, visit, visits) * BLOCK_N
            partial = visit >= visits.clear
            if BIASED or partial:
                addends = read_addends(masking.mask, coords, first_key, sizes.key_count, bias_unit, BLOCK_N)
                await_free(shared.k, turn)
                at(shared.addends, turn).store(addends)
                thread_barrier()
            where = (coords.batch, key_head, first_key, sizes.key_count)
            load_tile(shared.k, turn, operands.key, masking.key_rows, masking.live, partial, where)
            if visit == 0:  # After K, whose slot comes free sooner.
                for consumer in range(CONSUMERS):
                    if job < end_of_jobs(consumer, jobs):
                        query_turn = job // gl.num_programs(0) * CONSUMERS + consumer
                        await_free(shared.q, query_turn)
                        first_query = coords.first_query + consumer * ROWS
                        fill(shared.q, query_turn, operands.query, coords.batch, coords.head, first_query)
            load_tile(shared.v, turn, operands.value, masking.value_rows, masking.live, partial, where)
            if job >= jobs.whole:
                for consumer in range(CONSUMERS):
                    if job >= end_of_jobs(consumer, jobs):  # on behalf of an idle consumer
                        release(shared.k, turn)
                        release(shared.v, turn)
            turn += 1


@gluon.jit
def load_tile(
    ring: Ring,
    turn: gl.tensor,
    descriptor: hopper.tma.tensor_descriptor,
    rows: gl.tuple,
    live: gl.tuple,
    partial: gl.tensor,
    where: gl.tuple,
) -> None:
    batch, head, first_key, key_count = where
    if live[0] is not None and partial:
        source = locate_head(rows[0], rows[1], rows[2], rows[3], batch, head)
        flags = live[0] + batch * live[1] + head * live[2]
        fill_with_live_rows(ring, turn, source, descriptor.shape[3], flags, first_key, key_count)
    else:
        await_free(ring, turn)
        fill(ring, turn, descriptor, batch, head, first_key)


@gluon.jit
def fill_with_live_rows(
    ring: Ring,
    turn: gl.tensor,
    source: Head,
    size: gl.tensor,
    live: gl.tensor,
    first_key: gl.tensor,
    key_count: gl.tensor,
) -> None:
    """Dead keys become zeros: a weight of 0 would not cancel a NaN."""
    slot = contents(ring, turn)
    VECTOR: gl.constexpr = 128 // slot.dtype.primitive_bitwidth
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, VECTOR], [8, 4], [gl.num_warps(), 1], [1, 0])
    keys = first_key + gl.arange(0, slot.shape[0], gl.SliceLayout(1, LAYOUT))
    channels = gl.arange(0, slot.shape[1], gl.SliceLayout(0, LAYOUT))
    wanted = live_keys(live, keys, key_count)[:, None] & (channels < size // VECTOR * VECTOR)[None, :]
    await_free(ring, turn)
    load_rows(slot, source.start + keys.to(gl.int64)[:, None] * source.row_stride + channels[None, :], wanted)
    hopper.async_copy.commit_group()
    hopper.async_copy.wait_group(0)
    hopper.fence_async_shared()
    thread_barrier()
    hopper.mbarrier.arrive(at(ring.full, turn))
