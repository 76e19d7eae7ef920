"""Kernels that compile in a moment, for tests of the launcher."""

from __future__ import annotations

from typing import NamedTuple

from attention_pack.kernels.hopper.jobs import CONSUMERS, Jobs, Sizes, end_of_jobs, locate_job
from attention_pack.kernels.launcher.dialect import tl, triton
from attention_pack.kernels.launcher.launch import entry_point

SIZE = 64
BITS_OF_A_HALF = 0x3F000000
OPTIONS = {"num_warps": 2, "num_stages": 1}


class Span(NamedTuple):
    size: tl.constexpr
    step: int


class Shape(NamedTuple):
    span: Span
    dtype: tl.dtype


SHAPE = Shape(Span(tl.constexpr(SIZE), 3), tl.int64)


@entry_point
def ramp(
    out: tl.tensor, base: tl.tensor, count: tl.int32, start: tl.int64, fraction: tl.float32, SHAPE: tl.constexpr
) -> None:
    """out[i] = start + i · step + the bits of `fraction` + base[i]"""
    index = tl.program_id(0) * SHAPE.span.size + tl.arange(0, SHAPE.span.size)
    values = start + index.to(SHAPE.dtype) * SHAPE.span.step + fraction.to(tl.int32, bitcast=True)
    if base is not None:
        values += tl.load(base + index, index < count)
    tl.store(out + index, values, index < count)


@triton.constexpr_function
def _abort() -> None:
    __import__("os").abort()  # Triton refuses to hash a global function.


@entry_point
def aborts_the_compiler(out: tl.tensor) -> None:
    _abort()


@triton.jit
def _odd_range() -> tl.tensor:
    return tl.arange(0, 3)


@entry_point
def does_not_compile(out: tl.tensor) -> None:
    tl.store(out + _odd_range(), 0)


@entry_point
def copy_block(source: tl.tensor, out: tl.tensor, first_row: tl.int32, SIZE: tl.constexpr) -> None:
    tl.store(out + tl.arange(0, SIZE)[:, None] * SIZE + tl.arange(0, SIZE), source.load([first_row, 0]))


@entry_point
def square(source: tl.tensor, out: tl.tensor) -> None:
    places = tl.arange(0, 32)[:, None] * 32 + tl.arange(0, 32)
    matrix = tl.load(source + places)
    tl.store(out + places, tl.dot(matrix, matrix))


@entry_point
def note_jobs(notes: tl.tensor, first: tl.int32, whole: tl.int32, count: tl.int32, parts: tl.int32):
    """For two heads of 500 queries: each consumer's plane · 1000 + first query, in each job that it works on."""
    jobs = Jobs(first, whole, count, parts)
    for consumer in tl.static_range(CONSUMERS):
        for job in range(tl.program_id(0), end_of_jobs(consumer, jobs), tl.num_programs(0)):
            place = locate_job(job, jobs, Sizes(2, 1, 500, 1))
            tl.store(
                notes + job * CONSUMERS + consumer,
                (place.batch * 2 + place.head) * 1000 + place.first_query + consumer * 64,
            )
