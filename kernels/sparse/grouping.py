"""Orders a head's rows so that each block holds similar ones: halves them again and again along their main direction.

Keys are similar if the queries score them alike, so they are measured by the queries' covariance; and the reverse.
"""

from __future__ import annotations

import torch

from ...system.gpu import KIB, Gpu
from ..launcher.declarations import cdiv
from ..launcher.dialect import tl, triton
from ..launcher.launch import Launch, entry_point
from ..operands.addressing import Head, locate_head
from . import BLOCK as BLOCK_ROWS
from . import Spans

BLOCK = tl.constexpr(BLOCK_ROWS)
SAMPLES = tl.constexpr(128)  # rows of a segment that choose its direction
POWER_STEPS, TWO_MEANS_STEPS = tl.constexpr(6), tl.constexpr(2)
RANK_BITS, RANKS = tl.constexpr(10), tl.constexpr(1024)
METRIC_ROWS = 1024
CHUNKS = ((256, 1), (1024, 4), (4096, 16))  # tokens that a program splits at a time, and its warps
TINY = tl.constexpr(1e-30)


@triton.jit
def gather_rows(head: Head, tokens: tl.tensor, wanted: tl.tensor, SIZE: tl.constexpr, WIDTH: tl.constexpr) -> tl.tensor:
    channels = tl.arange(0, WIDTH)[None, :]
    pointers = head.start + tokens.to(tl.int64)[:, None] * head.row_stride + channels
    return tl.load(pointers, mask=wanted[:, None] & (channels < SIZE), other=0.0)


@triton.jit
def locate_segment(program: tl.tensor, level: tl.tensor, fixed_blocks: tl.tensor, count: tl.tensor) -> tl.tuple:
    """Its head, and the places of its start, middle and end. Halves are whole blocks, whatever their number."""
    plane = program >> level
    halves = 2 * (program - (plane << level))
    blocks = tl.cdiv(count, BLOCK) - fixed_blocks
    start = (fixed_blocks + (halves * blocks >> level + 1)) * BLOCK
    middle = (fixed_blocks + ((halves + 1) * blocks >> level + 1)) * BLOCK
    end = (fixed_blocks + ((halves + 2) * blocks >> level + 1)) * BLOCK
    return plane, start, middle, tl.minimum(end, count)


@triton.jit
def are_live(live: tl.tensor, offset: tl.tensor, tokens: tl.tensor, wanted: tl.tensor) -> tl.tensor:
    if live is not None:
        wanted = tl.load(live + offset + tokens, mask=wanted, other=0) != 0
    return wanted


@triton.jit
def times(vectors: tl.tensor, matrix: tl.tensor) -> tl.tensor:
    """A matrix unit multiplies 16 vectors several times sooner than plain instructions do one."""
    if vectors.shape[0] == 1:
        product = tl.sum(vectors.T * matrix.to(tl.float32), 0, keep_dims=True)
    else:
        product = tl.dot(vectors.to(tl.float16), matrix)
    return product


@entry_point
def find_directions(
    source: tl.tensor,
    live: tl.tensor,
    order: tl.tensor,
    metrics: tl.tensor,
    directions: tl.tensor,
    stride_h: tl.int64,
    stride_n: tl.int32,
    live_h: tl.int64,
    heads_per_metric: tl.int32,
    count: tl.int32,
    fixed_blocks: tl.int32,
    level: tl.int32,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    VECTORS: tl.constexpr,
) -> None:
    """Write one segment's [direction, centre], scaled so that its rows lie up to about 1 from the centre."""
    plane, start, _, end = locate_segment(tl.program_id(0), level, fixed_blocks, count)
    if end - start > BLOCK:
        picks = tl.arange(0, SAMPLES)
        jitter = picks * 40503 & 0xFF  # keeps the picks from falling into one column of an image
        places = start + (picks * 0x100 + jitter).to(tl.int64) * (end - start) // (SAMPLES * 0x100)
        tokens = tl.load(order + plane.to(tl.int64) * count + places)
        wanted = are_live(live, plane * live_h, tokens, picks >= 0)
        rows = gather_rows(locate_head(source, 0, stride_h, stride_n, plane, plane), tokens, wanted, SIZE, WIDTH)
        mean = tl.sum(rows.to(tl.float32), 0) / tl.maximum(tl.sum(wanted.to(tl.float32), 0), 1.0)
        rows = tl.where(wanted[:, None], rows.to(tl.float32) - mean[None, :], 0.0)
        shrink = 1.0 / (tl.max(tl.abs(rows)) + TINY)
        rows = (rows * shrink).to(tl.float16)
        channels = tl.arange(0, WIDTH)
        metric_rows = Head(metrics + (plane // heads_per_metric).to(tl.int64) * (SIZE * SIZE), SIZE)
        metric = gather_rows(metric_rows, channels, channels < SIZE, SIZE, WIDTH)

        along = tl.where(picks[None, :] < SAMPLES // 2, 1.0, -1.0) + tl.zeros([VECTORS, 1], tl.float32)
        direction = tl.zeros([VECTORS, WIDTH], tl.float32)
        for step in tl.range(0, POWER_STEPS + TWO_MEANS_STEPS, num_stages=1):
            along = tl.where(step < POWER_STEPS, along, tl.where(along < 0, -1.0, 1.0))
            direction = times(times(along, rows), metric)
            along = times(direction, rows.T)
            unit = 1.0 / (tl.max(tl.abs(along), 1, keep_dims=True) + TINY)
            along *= unit
            direction *= unit
        found = tl.max(direction, 0) * shrink
        directions += tl.program_id(0).to(tl.int64) * (2 * WIDTH)
        tl.store(directions + channels, found)
        tl.store(directions + WIDTH, tl.sum(mean * found, 0))


@entry_point
def rank_rows(
    source: tl.tensor,
    live: tl.tensor,
    order: tl.tensor,
    directions: tl.tensor,
    ranks: tl.tensor,
    stride_h: tl.int64,
    stride_n: tl.int32,
    live_h: tl.int64,
    count: tl.int32,
    fixed_blocks: tl.int32,
    level: tl.int32,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """Write how far along its segment's direction each of one block's rows lies. Dead keys lie last."""
    LAST: tl.constexpr = RANKS - 1
    blocks = tl.cdiv(count, BLOCK) - fixed_blocks
    plane = tl.program_id(0) // blocks
    block = tl.program_id(0) % blocks
    segment = (plane << level) + (((block + 1) << level) - 1) // blocks
    _, start, _, end = locate_segment(segment, level, fixed_blocks, count)
    if end - start > BLOCK:
        places = (fixed_blocks + block) * BLOCK + tl.arange(0, BLOCK)
        cells = plane.to(tl.int64) * count + places
        tokens = tl.load(order + cells, mask=places < count, other=0)
        wanted = are_live(live, plane * live_h, tokens, places < count)
        rows = gather_rows(locate_head(source, 0, stride_h, stride_n, plane, plane), tokens, wanted, SIZE, WIDTH)
        directions += segment.to(tl.int64) * (2 * WIDTH)
        along = tl.sum(rows.to(tl.float32) * tl.load(directions + tl.arange(0, WIDTH))[None, :], 1)
        along -= tl.load(directions + WIDTH)
        rank = ((along / (0.25 + tl.abs(along)) + 1.0) * (0.5 * LAST)).to(tl.int32)
        rank = tl.where(wanted, tl.minimum(tl.maximum(rank, 0), LAST), LAST)  # Even NaN must get a rank in range.
        tl.store(ranks + cells, rank.to(tl.int16), mask=places < count)


@triton.jit
def count_below(ranks: tl.tensor, start: tl.tensor, end: tl.tensor, limit: tl.tensor, CHUNK: tl.constexpr) -> tl.tensor:
    counts = tl.zeros([CHUNK], tl.int32)
    for first in range(start, end, CHUNK):
        places = first + tl.arange(0, CHUNK)
        counts += (tl.load(ranks + places, mask=places < end, other=RANKS) < limit).to(tl.int32)
    return tl.sum(counts, 0)


@entry_point
def halve_segments(
    ranks: tl.tensor,
    order: tl.tensor,
    halved: tl.tensor,
    count: tl.int32,
    fixed_blocks: tl.int32,
    level: tl.int32,
    CHUNK: tl.constexpr,
) -> None:
    """Copy one segment's tokens, those ranked below the median first. Ties go by place, so the result never varies."""
    plane, start, middle, end = locate_segment(tl.program_id(0), level, fixed_blocks, count)
    base = plane.to(tl.int64) * count
    splits = end - start > BLOCK
    median = 0
    below = 0
    for bit in range(tl.where(splits, RANK_BITS, 0)):
        higher = median | (tl.full([], RANKS // 2, tl.int32) >> bit)
        found = count_below(ranks + base, start, end, higher, CHUNK)
        median = tl.where(found <= middle - start, higher, median)
        below = tl.where(found <= middle - start, found, below)
    room = middle - start - below  # for ties, in the first half
    lower_so_far = 0
    ties_so_far = 0
    for first in range(start, end, CHUNK):
        places = first + tl.arange(0, CHUNK)
        rank = tl.load(ranks + base + places, mask=(places < end) & splits, other=RANKS)
        both = tl.cumsum((rank < median).to(tl.int32) + ((rank == median).to(tl.int32) << 16), 0)
        ties = ties_so_far + (both >> 16)
        leading = lower_so_far + (both & 0xFFFF) + tl.minimum(ties, room)
        leads = (rank < median) | ((rank == median) & (ties <= room))
        target = tl.where(leads, start + leading - 1, middle + places - start - leading)
        tokens = tl.load(order + base + places, mask=places < end)
        tl.store(halved + base + tl.where(splits, target, places), tokens, mask=places < end)
        last = tl.max(both, 0)
        lower_so_far += last & 0xFFFF
        ties_so_far += last >> 16


def metric_of(rows: torch.Tensor, live: torch.Tensor | None, metrics: int) -> torch.Tensor:
    """The covariance of [heads, N, D] from a sample, pooled into `metrics` groups of heads and scaled to at most 1."""
    step = rows.shape[1] // METRIC_ROWS | 1
    sample = rows[:, ::step]
    if live is None:
        sample = sample - sample.mean(1, keepdim=True, dtype=torch.float32)
    else:
        dead = live[:, ::step, None] == 0
        sample = (sample - sample.float().masked_fill(dead, torch.nan).nanmean(1, keepdim=True)).masked_fill_(dead, 0)
    sample = sample.reshape(metrics, -1, rows.shape[2])
    with torch.autocast("cuda" if rows.is_cuda else "cpu", enabled=False):
        covariance = torch.bmm(sample.mT, sample)
    return covariance.div_(covariance.amax((1, 2), keepdim=True)).half()


def blocks_holding(spans: Spans) -> int:
    return cdiv(sum(end - start for start, end in spans), BLOCK_ROWS)


def group(
    rows: torch.Tensor,
    live: torch.Tensor | None,
    metric: torch.Tensor,
    first: Spans,
    gpu: Gpu,
    launch: Launch,
) -> torch.Tensor:
    """For [heads, N, D], the tokens in their new order as int32 [heads, N]. Those of `first` lead, ungrouped."""
    heads, count, size = rows.shape
    fixed_blocks = blocks_holding(first)
    blocks = cdiv(count, BLOCK_ROWS) - fixed_blocks
    levels = max(blocks - 1, 0).bit_length()
    edges = [0, *(edge for span in first for edge in span), count]
    tokens = torch.arange(count, dtype=torch.int32, device=rows.device)
    if first:
        spans = [*first, *zip(edges[::2], edges[1::2], strict=True)]
        tokens = torch.cat([tokens[start:end] for start, end in spans])
    order, halved = tokens.repeat(heads, 1), tokens.repeat(heads, 1)

    shape = {"SIZE": size, "WIDTH": max(triton.next_power_of_2(size), 16)}
    ranks = order.new_empty(order.shape, dtype=torch.int16)
    directions = order.new_empty((heads << levels) * shape["WIDTH"], dtype=torch.float32)
    if live is not None:  # Behind a load of bytes, Triton stages the rows twice, which a GeForce has no room for.
        live = live.to(torch.int16)
    strides = (*rows.stride()[:2], 0 if live is None else live.stride(0))
    # The matrix unit's operands take 68 KiB of shared memory, and more registers than a Radeon has.
    roomy = gpu.vendor == "nvidia" and gpu.shared_memory >= 96 * KIB
    finding = {**shape, "VECTORS": 16 if roomy else 1}
    for level in range(levels):
        segments, where = (heads << level, 1, 1), (count, fixed_blocks, level)
        arguments = (rows, live, order, metric, directions, *strides, heads // len(metric), *where)
        launch(find_directions, segments, arguments, finding, {"num_warps": 4 if roomy else 8})
        arguments = (rows, live, order, directions, ranks, *strides, *where)
        launch(rank_rows, (heads * blocks, 1, 1), arguments, shape, {"num_warps": 4})
        chunk, warps = next((each for each in CHUNKS if each[0] >= count >> level), CHUNKS[-1])
        launch(halve_segments, segments, (ranks, order, halved, *where), {"CHUNK": chunk}, {"num_warps": warps})
        order, halved = halved, order
    return order
