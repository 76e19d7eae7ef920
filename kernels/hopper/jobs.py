"""The tile scheduler: which queries and keys a program works on. Producer and consumers each work this out alike.

The last round of jobs seldom fills the GPU. So each of its blocks is shared out over two or three programs, in which
the other consumers stand idle. These are Triton functions on scalars, which Gluon can call and the interpreter run.
"""

from __future__ import annotations

from typing import NamedTuple

from ..launcher.dialect import tl, triton
from ..masking.masks import listed_place
from . import CONSUMER_COUNT

CONSUMERS = tl.constexpr(CONSUMER_COUNT)
ROWS = tl.constexpr(64)  # of one consumer


class Jobs(NamedTuple):
    first_block: tl.tensor  # A block is CONSUMERS × ROWS queries of one head.
    whole: tl.tensor  # So many jobs are one block each.
    count: tl.tensor
    parts: tl.tensor  # Each later block is so many jobs.


class Sizes(NamedTuple):
    heads: tl.tensor
    group: tl.tensor
    query_count: tl.tensor
    key_count: tl.tensor


class JobCoords(NamedTuple):
    plane: tl.tensor
    batch: tl.tensor
    head: tl.tensor
    first_query: tl.tensor


class Visits(NamedTuple):
    """First the clear tiles, then those with something masked. There is always one."""

    schedule: tl.tensor  # where it starts among the schedules
    clear: tl.tensor
    count: tl.tensor
    tile_count: tl.tensor


def share_out(first_block: int, blocks: int, programs: int) -> Jobs:
    left_over = blocks % programs
    parts = min(programs // left_over, CONSUMER_COUNT) if left_over else 1
    return Jobs(first_block, blocks - left_over, blocks + left_over * (parts - 1), parts)


@triton.jit
def locate_job(job: tl.tensor, jobs: Jobs, sizes: Sizes) -> JobCoords:
    block = jobs.first_block + tl.where(job < jobs.whole, job, jobs.whole + (job - jobs.whole) // jobs.parts)
    per_plane = tl.cdiv(sizes.query_count, CONSUMERS * ROWS)
    plane = block // per_plane
    return JobCoords(plane, plane // sizes.heads, plane % sizes.heads, block % per_plane * (CONSUMERS * ROWS))


@triton.jit
def end_of_jobs(consumer: tl.tensor, jobs: Jobs) -> tl.tensor:
    """The consumer works on its program's jobs below this."""
    return tl.where(consumer * jobs.parts // CONSUMERS == tl.program_id(0) % jobs.parts, jobs.count, jobs.whole)


@triton.jit
def plan_visits(schedules: tl.tuple, coords: JobCoords, key_count: tl.tensor, BLOCK_N: tl.constexpr) -> Visits:
    """`schedules` are the block mask's, or None, and their strides."""
    tile_count = tl.cdiv(key_count, BLOCK_N)
    if schedules[0] is None:
        visits = Visits(0, key_count // BLOCK_N, tile_count, tile_count)
    else:
        start = coords.batch * schedules[1] + coords.head * schedules[2]
        clear, partial = tl.load(schedules[0] + start), tl.load(schedules[0] + start + 1)
        visits = Visits(start, clear, tl.maximum(clear + partial, 1), tile_count)
    return visits


@triton.jit
def visited_tile(schedules: tl.tuple, visit: tl.tensor, visits: Visits) -> tl.tensor:
    if schedules[0] is None:
        tile = visit
    else:
        listed = listed_place(visit, visits.clear, visits.tile_count)
        tile = tl.load(schedules[0] + visits.schedule + 2 + listed)
        # Where the mask hides every key, the schedule is empty, and any tile gives zeros.
        tile = tl.minimum(tl.maximum(tile, 0), visits.tile_count - 1)
    return tile
