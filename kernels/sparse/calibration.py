"""How many key blocks each head needs: sampled rows are computed at several densities, and exactly."""

from __future__ import annotations

import functools
from typing import NamedTuple

import torch

from ..dialect import tl, triton
from ..launch import entry_point
from .grouping import BLOCK, TINY
from .selection import Rated, lanes_for, least_of_the_best
from .shares import attend_shares
from .tiles import table_width

ROWS = 256
LEVELS = tl.constexpr(5)  # The last keeps every block.
MOST_DENSITY = 0.6  # A head that needs more runs dense.
# A flat head's error is small, but all of it is bias, which costs a clip more than noise does. So no head gets a
# density below this over the square of max_error, up to HIGHEST_FLOOR.
FLOOR, HIGHEST_FLOOR = 0.0017, 0.2
MARGIN = 0.95  # for the sample's own noise
SHARES = tl.constexpr(4)
ROWS_PER_PROGRAM = tl.constexpr(8)
GOLDEN = (5**0.5 - 1) / 2


class Sample(NamedTuple):
    picks: torch.Tensor  # the rows' places in the order
    exact: torch.Tensor  # [heads, rows, channels]


@entry_point
def find_cutoffs(
    worth: tl.tensor,
    plan: tl.tensor,
    cutoffs: tl.tensor,
    rows: tl.int32,
    query_blocks: tl.int32,
    key_blocks: tl.int32,
    WIDTH: tl.constexpr,
) -> None:
    """For one head, level and sampled row."""
    plane = tl.program_id(0) // (LEVELS * rows)
    place = tl.program_id(0) % (LEVELS * rows)
    count = tl.load(plan + LEVELS * rows + place // rows)
    worth += (plane * query_blocks + tl.load(plan + place) // BLOCK).to(tl.int64) * table_width(key_blocks)
    ratings = tl.load(worth + tl.arange(0, WIDTH), mask=tl.arange(0, WIDTH) < key_blocks, other=-1)
    tl.store(cutoffs + tl.program_id(0), least_of_the_best(ratings, count, key_blocks))


@triton.jit
def join_shares(
    outputs: tl.tensor, masses: tl.tensor, slots: tl.tensor, SIZE: tl.constexpr, WIDTH: tl.constexpr
) -> tl.tensor:
    shares = slots[:, None] * SHARES + tl.arange(0, SHARES)[None, :]
    mass = tl.load(masses + shares)
    weights = tl.exp2(mass - tl.max(mass, 1, keep_dims=True))
    weights /= tl.sum(weights, 1, keep_dims=True)
    channels = tl.arange(0, WIDTH)[None, None, :]
    return tl.sum(
        tl.load(outputs + shares[:, :, None] * SIZE + channels, channels < SIZE, 0.0) * weights[:, :, None], 1
    )


@entry_point
def compare_levels(
    outputs: tl.tensor,
    masses: tl.tensor,
    exact: tl.tensor,
    squares: tl.tensor,
    rows: tl.int32,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """For a few rows: each level's squared error, and in the last level's place the squared output."""
    plane = (tl.program_id(0) // (rows // ROWS_PER_PROGRAM)).to(tl.int64)
    own = tl.program_id(0) % (rows // ROWS_PER_PROGRAM) * ROWS_PER_PROGRAM + tl.arange(0, ROWS_PER_PROGRAM)
    channels = tl.arange(0, WIDTH)[None, :]
    right = join_shares(outputs, masses, (plane * LEVELS + LEVELS - 1) * rows + own, SIZE, WIDTH)
    tl.store(exact + (plane * rows + own)[:, None] * SIZE + channels, right, mask=channels < SIZE)
    tl.store(squares + (plane * LEVELS + LEVELS - 1) * rows + own, tl.sum(right * right, 1))
    for level in range(LEVELS - 1):
        slots = (plane * LEVELS + level) * rows + own
        error = join_shares(outputs, masses, slots, SIZE, WIDTH) - right
        tl.store(squares + slots, tl.sum(error * error, 1))


@entry_point
def decide_counts(
    squares: tl.tensor, plan: tl.tensor, kept: tl.tensor, rows: tl.int32, limit: tl.float32, WIDTH: tl.constexpr
) -> None:
    """Come down from dense for as long as the error stays within the limit, the last stretch by interpolation."""
    own = tl.arange(0, WIDTH)
    squares += tl.program_id(0).to(tl.int64) * LEVELS * rows + own
    counts = plan + LEVELS * rows
    allowed = tl.sum(tl.load(squares + (LEVELS - 1) * rows, own < rows, 0.0), 0) * limit * limit + TINY
    count = tl.load(counts + LEVELS - 1).to(tl.float32)
    room = tl.zeros([], tl.float32)  # in bits, at `count`; negative once the limit is passed
    for level in tl.static_range(LEVELS - 2, -1, -1):
        next_room = tl.log2(allowed / (tl.sum(tl.load(squares + level * rows, own < rows, 0.0), 0) + TINY))
        next_room = tl.where(next_room >= -100.0, tl.minimum(next_room, 100.0), -100.0)  # NaN gives dense.
        way = tl.where(next_room >= 0, 1.0, room / (room - next_room))
        count += tl.where(room >= 0, way * (tl.load(counts + level) - count), 0.0)
        room = tl.where(room >= 0, next_room, room)
    tl.store(kept + tl.program_id(0), tl.ceil(count).to(tl.int32))


def kept_at(density: float, key_blocks: int, exact_blocks: int) -> int:
    return min(exact_blocks + max(round(density * (key_blocks - exact_blocks)), 1), key_blocks)


def calibrate(rated: Rated, kept: torch.Tensor, rows: range, exact_blocks: int, max_error: float) -> Sample:
    """Fills `kept`, which holds zeros. `rows` are the places in the order that are not dense anyway."""
    heads, size, launch = len(kept), rated.keys.values.shape[2], rated.run.launch
    plan = _plan(rows, rated.key_blocks, exact_blocks, max_error, kept.is_cuda).to(kept.device, non_blocking=True)
    count = len(plan) // LEVELS.value - 1
    cutoffs = kept.new_empty((heads, LEVELS.value * count))
    arguments = (rated.worth, plan, cutoffs, count, rated.query_blocks, rated.key_blocks)
    launch(find_cutoffs, (cutoffs.numel(), 1, 1), arguments, *lanes_for(rated.key_blocks))
    shares = attend_shares(rated, plan, cutoffs, kept, SHARES.value, of_centres=False)

    exact, squares = shares.masses.new_empty((heads, count, size)), shares.masses.new_empty(cutoffs.shape)
    shape = {"SIZE": size, "WIDTH": triton.next_power_of_2(size)}
    grid = heads * count // ROWS_PER_PROGRAM.value, 1, 1
    launch(compare_levels, grid, (*shares, exact, squares, count), shape, {"num_warps": 4})
    launch(
        decide_counts,
        (heads, 1, 1),
        (squares, plan, kept, count, MARGIN * max_error),
        {"WIDTH": ROWS},
        {"num_warps": 1},
    )
    return Sample(plan[:count], exact)


@functools.lru_cache(maxsize=64)
def _plan(rows: range, key_blocks: int, exact_blocks: int, max_error: float, pinned: bool) -> torch.Tensor:
    """The sampled rows once for each level, and then the levels' counts of blocks.

    One row comes from each equal stretch of the order, in which similar rows lie together.
    """
    count = min(ROWS, len(rows) + -len(rows) % ROWS_PER_PROGRAM.value)
    picks = [rows[int((stretch + stretch * GOLDEN % 1) * len(rows) / count)] for stretch in range(count)]
    floor, steps = min(FLOOR / max_error**2, HIGHEST_FLOOR), LEVELS.value - 2
    densities = [*(floor * (MOST_DENSITY / floor) ** (level / steps) for level in range(steps + 1)), 1]
    counts = [kept_at(density, key_blocks, exact_blocks) for density in densities]
    return torch.tensor(picks * len(counts) + counts, dtype=torch.int32, device="cpu", pin_memory=pinned)
