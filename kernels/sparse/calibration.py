"""How many key blocks each head needs, where nothing is known of it: its sample is computed at several densities."""

from __future__ import annotations

import functools

import torch

from ..launcher.dialect import tl
from ..launcher.launch import entry_point
from .grouping import BLOCK, TINY
from .measuring import MOST_DENSITY, ROWS, ROWS_PER_PROGRAM, Sample, kept_at, row_shape
from .ranking import keep_best, lanes_for
from .selection import Rated
from .shares import attend_shares, join_shares
from .tiles import table_width

LEVELS = tl.constexpr(4)
# A flat head's error is small, but all of it is bias, which costs a clip more than noise does. So no head gets a
# density below this over the square of max_error, up to HIGHEST_FLOOR.
FLOOR, HIGHEST_FLOOR = 0.0017, 0.2
MARGIN = 0.95  # for the sample's own noise
SHARES = tl.constexpr(4)


@entry_point
def find_cutoffs(
    worth: tl.tensor,
    picks: tl.tensor,
    counts: tl.tensor,
    cutoffs: tl.tensor,
    rows: tl.int32,
    query_blocks: tl.int32,
    key_blocks: tl.int32,
    WIDTH: tl.constexpr,
) -> None:
    """For one head, level and sampled row."""
    plane = tl.program_id(0) // (LEVELS * rows)
    place = tl.program_id(0) % (LEVELS * rows)
    count = tl.load(counts + place // rows)
    worth += (plane * query_blocks + tl.load(picks + place) // BLOCK).to(tl.int64) * table_width(key_blocks)
    ratings = tl.load(worth + tl.arange(0, WIDTH), mask=tl.arange(0, WIDTH) < key_blocks, other=-1)
    tl.store(cutoffs + tl.program_id(0), keep_best(ratings, count, key_blocks)[0])


@entry_point
def compare_levels(
    outputs: tl.tensor,
    masses: tl.tensor,
    channel_scales: tl.tensor,
    exact: tl.tensor,
    squares: tl.tensor,
    group: tl.int32,
    rows: tl.int32,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """For a few rows: each level's squared error, and after them the squared output."""
    plane = (tl.program_id(0) // (rows // ROWS_PER_PROGRAM)).to(tl.int64)
    own = tl.program_id(0) % (rows // ROWS_PER_PROGRAM) * ROWS_PER_PROGRAM + tl.arange(0, ROWS_PER_PROGRAM)
    channels = tl.arange(0, WIDTH)[None, :]
    right = tl.load(exact + (plane * rows + own)[:, None] * SIZE + channels, channels < SIZE, 0.0)
    squares += plane * (LEVELS + 1) * rows + own
    tl.store(squares + LEVELS * rows, tl.sum(right * right, 1))
    for level in range(LEVELS):
        slots = (plane * LEVELS + level) * rows + own
        error = join_shares(outputs, masses, slots, SHARES, channel_scales, plane // group, SHARES, SIZE, WIDTH) - right
        tl.store(squares + level * rows, tl.sum(error * error, 1))


@entry_point
def decide_counts(
    squares: tl.tensor, counts: tl.tensor, kept: tl.tensor, rows: tl.int32, limit: tl.float32, WIDTH: tl.constexpr
) -> None:
    """Come down from dense for as long as the error stays within the limit, the last part by interpolation."""
    own = tl.arange(0, WIDTH)
    squares += tl.program_id(0).to(tl.int64) * (LEVELS + 1) * rows + own
    allowed = tl.sum(tl.load(squares + LEVELS * rows, own < rows, 0.0), 0) * limit * limit + TINY
    count = tl.load(counts + LEVELS).to(tl.float32)
    room = tl.zeros([], tl.float32)  # in bits, at `count`; negative once the limit is passed
    for level in tl.static_range(LEVELS - 1, -1, -1):
        next_room = tl.log2(allowed / (tl.sum(tl.load(squares + level * rows, own < rows, 0.0), 0) + TINY))
        next_room = tl.where(next_room >= -100.0, tl.minimum(next_room, 100.0), -100.0)  # NaN gives dense.
        way = tl.where(next_room >= 0, 1.0, room / (room - next_room))
        count += tl.where(room >= 0, way * (tl.load(counts + level) - count), 0.0)
        room = tl.where(room >= 0, next_room, room)
    tl.store(kept + tl.program_id(0), tl.ceil(count).to(tl.int32))


def calibrate(
    rated: Rated, kept: torch.Tensor, sample: Sample, channel_scales: torch.Tensor | None, max_error: float
) -> None:
    """Fills `kept`, which holds zeros."""
    (heads, rows, size), launch = sample.exact.shape, rated.run.launch
    counts = _counts(rated.key_blocks, rated.exact_blocks, max_error, kept.is_cuda).to(kept.device, non_blocking=True)
    picks, cutoffs = sample.picks.repeat(LEVELS.value), kept.new_empty((heads, LEVELS.value * rows))
    arguments = (rated.worth, picks, counts, cutoffs, rows, rated.query_blocks, rated.key_blocks)
    launch(find_cutoffs, (cutoffs.numel(), 1, 1), arguments, *lanes_for(rated.key_blocks))
    shares = attend_shares(rated, picks, cutoffs, kept, SHARES.value, of_centres=False)

    squares = shares.masses.new_empty((heads, LEVELS.value + 1, rows))
    compared = (*shares, channel_scales, sample.exact, squares, rated.group, rows)
    launch(compare_levels, (heads * rows // ROWS_PER_PROGRAM.value, 1, 1), compared, row_shape(size), {"num_warps": 4})
    decided = (squares, counts, kept, rows, MARGIN * max_error)
    launch(decide_counts, (heads, 1, 1), decided, {"WIDTH": ROWS}, {"num_warps": 1})


@functools.lru_cache(maxsize=64)
def _counts(key_blocks: int, exact_blocks: int, max_error: float, pinned: bool) -> torch.Tensor:
    """Each level's count of blocks, and then that of all."""
    floor, gaps = min(FLOOR / max_error**2, HIGHEST_FLOOR), LEVELS.value - 1
    densities = [*(floor * (MOST_DENSITY / floor) ** (level / gaps) for level in range(gaps + 1)), 1]
    counts = [kept_at(density, key_blocks, exact_blocks) for density in densities]
    return torch.tensor(counts, dtype=torch.int32, device="cpu", pin_memory=pinned)
