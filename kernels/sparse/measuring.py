"""Measures each head's result on a sample of rows, and computes a head that is over its budget again.

The GPU decides which heads those are. So the launches that mend are always made, and mostly find nothing to do.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import torch

from ..launcher.dialect import tl, triton
from ..launcher.launch import Launch, entry_point
from .attention import attend_sparse
from .grouping import BLOCK, TINY
from .rounds import launch_rounds
from .selection import Rated, Selection, choose_blocks
from .shares import attend_shares, join_shares

ROWS = 256
ROWS_PER_PROGRAM = tl.constexpr(8)
MOST_SHARES = tl.constexpr(16)  # With them, three heads' samples fill a large GPU.
LEAST_SHARE = 8  # key blocks
MOST_DENSITY = 0.6  # A head that needs more runs dense.
AIM = tl.constexpr(0.85)  # of the budget, for a mended head: the next calls should not need mending too
GOLDEN = (5**0.5 - 1) / 2


class Sample(NamedTuple):
    picks: torch.Tensor  # the rows' places in the order
    exact: torch.Tensor  # [heads, rows, channels]


class Ledger(NamedTuple):
    """Where a turn's heads are written down."""

    kept: torch.Tensor  # the counts of blocks that the next call should start from
    findings: torch.Tensor  # the error and the density of the result that stands
    first: int  # the place of the turn's first head in both


@entry_point
def join_exact_rows(
    outputs: tl.tensor,
    masses: tl.tensor,
    channel_scales: tl.tensor,
    exact: tl.tensor,
    group: tl.int32,
    rows: tl.int32,
    shares: tl.int32,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    slots = tl.program_id(0).to(tl.int64) * ROWS_PER_PROGRAM + tl.arange(0, ROWS_PER_PROGRAM)
    key_plane = tl.program_id(0) // (rows // ROWS_PER_PROGRAM) // group
    joined = join_shares(outputs, masses, slots, shares, channel_scales, key_plane, MOST_SHARES, SIZE, WIDTH)
    channels = tl.arange(0, WIDTH)[None, :]
    tl.store(exact + slots[:, None] * SIZE + channels, joined, mask=channels < SIZE)


@triton.jit
def sampled_error(
    out: tl.tensor,
    out_n: tl.tensor,
    order: tl.tensor,
    picks: tl.tensor,
    exact: tl.tensor,
    rows: tl.tensor,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    channels = tl.arange(0, WIDTH)[None, :]
    wrong = tl.zeros([BLOCK], tl.float32)
    whole = tl.zeros([BLOCK], tl.float32)
    for first in tl.range(0, rows, BLOCK, num_stages=1):
        own = first + tl.arange(0, BLOCK)
        tokens = tl.load(order + tl.load(picks + own, mask=own < rows, other=0)).to(tl.int64)
        wanted = (own < rows)[:, None] & (channels < SIZE)
        right = tl.load(exact + own[:, None] * SIZE + channels, wanted, 0.0)
        error = tl.load(out + tokens[:, None] * (out_n // 8 * 8) + channels, wanted, 0.0).to(tl.float32) - right
        wrong += tl.sum(error * error, 1)
        whole += tl.sum(right * right, 1)
    return tl.sqrt(tl.sum(wrong, 0) / (tl.sum(whole, 0) + TINY))


@triton.jit
def exact_share(counts: tl.tensor, query_blocks: tl.tensor, key_blocks: tl.tensor) -> tl.tensor:
    total = tl.zeros([1024], tl.int32)
    for first in tl.range(0, query_blocks, 1024, num_stages=1):
        blocks = first + tl.arange(0, 1024)
        total += tl.load(counts + 2 * blocks + 1, mask=blocks < query_blocks, other=0)
    return tl.sum(total, 0).to(tl.float32) / (query_blocks * key_blocks).to(tl.float32)


@entry_point
def judge_heads(
    out: tl.tensor,
    order: tl.tensor,
    picks: tl.tensor,
    exact: tl.tensor,
    counts: tl.tensor,
    given: tl.tensor,
    trying: tl.tensor,
    kept: tl.tensor,
    findings: tl.tensor,
    first: tl.int32,
    order_h: tl.int64,
    out_n: tl.int32,
    rows: tl.int32,
    query_blocks: tl.int32,
    key_blocks: tl.int32,
    exact_blocks: tl.int32,
    most_blocks: tl.int32,
    budget: tl.float32,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """Sets the blocks that one head is `trying` in the next round. More than there are means that it is settled."""
    plane = tl.program_id(0)
    count = tl.load(trying + plane)
    is_first = count == tl.load(given + plane)
    tl.debug_barrier()  # Every thread has read the count before it changes.
    if count <= key_blocks:
        error = tl.zeros([], tl.float32)
        density = tl.full([], 1.0, tl.float32)
        if count < key_blocks:
            exact += plane.to(tl.int64) * rows * SIZE
            error = sampled_error(out + plane * SIZE, out_n, order + plane * order_h, picks, exact, rows, SIZE, WIDTH)
            density = exact_share(counts + 2 * plane * query_blocks, query_blocks, key_blocks)
        needed = count
        again = key_blocks + 1
        if error > budget:  # NaN is not, and is left to the guard.
            # Errors fall about as the root of the density, or faster.
            excess = error / (budget * AIM)
            wanted = exact_blocks + tl.ceil((count - exact_blocks) * excess * excess)
            needed = tl.where(wanted <= most_blocks, wanted, key_blocks).to(tl.int32)
            again = tl.where(is_first, needed, key_blocks)
        tl.store(kept + first + plane, needed)
        tl.store(findings + 2 * (first + plane), tl.where(again == key_blocks, 0.0, error))
        tl.store(findings + 2 * (first + plane) + 1, tl.where(again == key_blocks, 1.0, density))
        tl.store(trying + plane, again)


def kept_at(density: float, key_blocks: int, exact_blocks: int) -> int:
    return min(exact_blocks + max(round(density * (key_blocks - exact_blocks)), 1), key_blocks)


def row_shape(size: int) -> dict[str, int]:
    return {"SIZE": size, "WIDTH": 1 << (size - 1).bit_length()}


def take_sample(rated: Rated, kept: torch.Tensor, rows: range, channel_scales: torch.Tensor | None) -> Sample:
    """Some of `rows`, which are places in the order, computed exactly. Heads that keep all their blocks are skipped."""
    heads, size = kept.shape[0], rated.keys.values.shape[2]
    table = _picks_and_cutoffs(rows, heads, kept.is_cuda).to(kept.device, non_blocking=True)
    picks, cutoffs, count = table[0], table[1:], table.shape[1]
    shares = min(rated.key_blocks // LEAST_SHARE + 2, MOST_SHARES.value)
    parts = attend_shares(rated, picks, cutoffs, kept, shares, of_centres=False)
    exact = parts.masses.new_empty((heads, count, size))
    arguments = (*parts, channel_scales, exact, rated.group, count, shares)
    grid = heads * count // ROWS_PER_PROGRAM.value, 1, 1
    rated.run.launch(join_exact_rows, grid, arguments, row_shape(size), {"num_warps": 8})
    return Sample(picks, exact)


def attend_within(
    budget: float | None,
    attempt: Callable[[Rated, torch.Tensor], Selection],
    kept: torch.Tensor,
    rated: Rated,
    sample: Sample,
    order: torch.Tensor,
    out: torch.Tensor,
    ledger: Ledger,
) -> None:
    """`attempt` fills `out`. A head over the budget gets more blocks, and all of them if that is not enough."""
    blocks = rated.query_blocks, rated.key_blocks, rated.exact_blocks
    sizes = order.stride(0), out.stride(1), sample.picks.shape[0], *blocks, kept_at(MOST_DENSITY, *blocks[1:])
    trying = kept.clone()

    def attempt_and_judge(launch: Launch) -> None:
        counts = attempt(rated._replace(run=rated.run._replace(launch=launch)), trying).counts
        arguments = (out, order, *sample, counts, kept, trying, *ledger, *sizes, budget or math.inf)
        launch(judge_heads, (kept.shape[0], 1, 1), arguments, row_shape(out.shape[2]), {"num_warps": 8})

    if budget is None:
        attempt_and_judge(rated.run.launch)
    else:  # With all blocks there is no tail to correct, and nothing to judge.
        launch_rounds(2, attempt_and_judge, rated.run.launch, closing=(choose_blocks, attend_sparse))


@functools.lru_cache(maxsize=64)
def _picks_and_cutoffs(rows: range, heads: int, pinned: bool) -> torch.Tensor:
    """One row from each equal stratum of the order, in which similar rows lie together. Then zeros, which keep all."""
    count = min(ROWS, len(rows) + -len(rows) % ROWS_PER_PROGRAM.value)
    picks = [rows[int((stratum + stratum * GOLDEN % 1) * len(rows) / count)] for stratum in range(count)]
    return torch.tensor([picks, *[[0] * count] * heads], dtype=torch.int32, device="cpu", pin_memory=pinned)
