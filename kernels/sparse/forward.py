"""Runs one sparse attention call, a few heads at a time. Nothing here waits for the GPU."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import torch

from ...system.gpu import Gpu
from .. import HIDING_GAP
from ..common.specialization import spec_for
from ..configs.tile import Tile
from ..forward import DTYPES, aligned, precision_for, without_bf16
from ..launcher.declarations import cdiv  # Triton's own takes microseconds, and a call needs a dozen.
from ..launcher.launch import INTERPRETING, Launch, on_device
from ..operands.narrow import narrow
from ..operands.quantize import gather_statistics, int8_shape
from ..operands.values import Storage, sample_channel_scales
from . import BLOCK, Pattern, Spans, selection
from .attention import SHARES, attend
from .calibration import calibrate
from .grouping import blocks_holding, group, metric_of
from .measuring import Ledger, attend_within, kept_at, take_sample
from .packing import DEAD, pack_keys, pack_queries, whole_blocks
from .tiles import Launcher

MOST_TABLE_BYTES = 512 << 20  # All that grows with the square of the length. Past it, a head's queries take turns.
BYTES_PER_CELL = 12  # excess, worth and schedule
LEAST_SCRATCH_BYTES = 72 << 20  # Smaller turns would not fill a GPU.
SCRATCH_SHARE = 1.4  # of Q's size, for one turn's copies and tables


class Settings(NamedTuple):
    max_error: float
    density: float | None = None  # in place of max_error
    exact_keys: Spans = ()
    dense_queries: Spans = ()


class Result(NamedTuple):
    out: torch.Tensor
    pattern: Pattern
    findings: torch.Tensor  # for each of `kept`: the error on the sampled rows, and the share of exact blocks
    is_budgeted: bool  # whether max_error decided, and had blocks to decide on

    @property
    def errors(self) -> torch.Tensor:
        return self.findings[..., 0]


class _Turn(NamedTuple):
    heads: slice
    key_heads: slice
    number: int  # of its chunk of queries
    rows: range  # places in the order


def forward(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    mask: torch.Tensor | None,
    scale: float,
    settings: Settings,
    tile: Tile,
    gpu: Gpu,
    overflow: torch.Tensor | None = None,
    pattern: Pattern | None = None,
    launch: Launch = on_device,
) -> Result:
    """As the dense `forward`, with a mask that is the same for all queries of a key head."""
    if query.is_cuda and query.get_device() != torch.cuda.current_device():
        with torch.cuda.device(query.device):
            return forward(query, key, value, mask, scale, settings, tile, gpu, overflow, pattern, launch)
    dtype, value_size = query.dtype, value.shape[3]
    if scale < 0:
        query, scale = -query, -scale
    query, key, value = (aligned(without_bf16(x) if INTERPRETING else x).detach() for x in (query, key, value))
    batches, heads, query_count, _ = query.shape
    key_heads, key_count = key.shape[1:3]
    bias = None if mask is None else _key_bias(mask).expand(batches, key_heads, key_count)
    live = None if bias is None else (bias > DEAD.value).view(torch.int8)
    turns = list(_turns(query, key, value))
    key_blocks, exact_blocks = cdiv(key_count, BLOCK), blocks_holding(settings.exact_keys)
    budget = settings.max_error if settings.density is None else None
    calibrates = pattern is None and budget is not None
    if pattern is None:
        count = 0 if settings.density is None else kept_at(settings.density, key_blocks, exact_blocks)
        kept = query.new_full((batches, turns[-1].number + 1, heads), count, dtype=torch.int32)
        pattern = Pattern(*_orders(query, key, live, settings, gpu, launch), kept)
    next_kept, findings = torch.empty_like(pattern.kept), query.new_empty((*pattern.kept.shape, 2), dtype=torch.float32)

    out = query.new_empty((batches, query_count, heads, value.shape[3])).transpose(1, 2)
    overflow = pattern.kept.new_empty(1) if overflow is None else overflow
    statistics = gather_statistics(query, key, live, launch).view(batches, key_heads, -1)
    precision = precision_for("sparse", value.dtype, tile, gpu)
    spec = spec_for(precision, tile, gpu, int8_shape(key.shape[3])["STORED"], value.shape[3])
    run = Launcher(spec, tile, gpu, launch)
    all_channel_scales = (
        sample_channel_scales(value, live, DTYPES[precision.values], launch) if precision.tile_sums else None
    )

    def take(batch: int, turn: _Turn) -> None:
        own, shared = (batch, turn.heads), (batch, turn.key_heads)
        v, channel_scales, scaling = value[shared], None, None
        if all_channel_scales is not None:
            channel_scales = all_channel_scales[shared]
            scaling = channel_scales, Storage(DTYPES[precision.values], tile.block_n, bool(spec.reordered_keys))
        elif precision.narrows_values:
            alive = None if live is None else live[shared][None]
            (v,), channel_scales = narrow(v[None], alive, torch.float16, launch, per_channel=True, stages=1)
        own_bias = None if bias is None else bias[shared]
        key_order = _even(pattern.key_order[shared])
        keys = pack_keys(key[shared], v, scaling, own_bias, key_order, statistics[shared], tile, launch)
        del v
        order = _even(pattern.query_order[own][:, turn.rows.start : turn.rows.stop])
        queries = pack_queries(query[own], order, statistics[shared], heads // key_heads, float(scale), launch)
        kept = _even(pattern.kept[batch, turn.number, turn.heads])
        rated = selection.rate(queries, keys, kept, exact_blocks, run)
        dense_blocks = max(blocks_holding(settings.dense_queries) - turn.rows.start // BLOCK, 0)
        sampled = range(dense_blocks * BLOCK, len(turn.rows)) or range(len(turn.rows))
        sample = take_sample(rated, kept, sampled, channel_scales)
        if calibrates:
            calibrate(rated, kept, sample, channel_scales, settings.max_error)
        own_out = out[own]

        def attempt(rated: selection.Rated, counts: torch.Tensor) -> selection.Selection:
            chosen = selection.choose(rated, counts, dense_blocks)
            attend(rated, chosen, counts, order, channel_scales, own_out, overflow)
            return chosen

        ledger = Ledger(next_kept, findings, (batch * next_kept.shape[1] + turn.number) * heads + turn.heads.start)
        attend_within(budget, attempt, kept, rated, sample, order, own_out, ledger)

    for batch, turn in itertools.product(range(batches), turns):
        take(batch, turn)
    if out.shape[3] != value_size:
        out = out[..., :value_size].transpose(1, 2).contiguous().transpose(1, 2)
    is_budgeted = budget is not None and kept_at(0, key_blocks, exact_blocks) < key_blocks
    return Result(out.to(dtype), pattern._replace(kept=next_kept), findings, is_budgeted)


def _key_bias(mask: torch.Tensor) -> torch.Tensor:
    """[batches or 1, heads or 1, keys], in bits below the highest."""
    mask = mask[:, :, 0]
    bias = torch.where(mask, 0.0, -torch.inf).float() if mask.dtype == torch.bool else mask.float()
    bias = bias - bias.amax(2, keepdim=True)
    return torch.where(bias >= -HIDING_GAP, bias / math.log(2), DEAD.value).contiguous()


def _orders(
    query: torch.Tensor, key: torch.Tensor, live: torch.Tensor | None, settings: Settings, gpu: Gpu, launch: Launch
) -> tuple[torch.Tensor, torch.Tensor]:
    query_orders, key_orders = [], []
    for batch, (q, k) in enumerate(zip(query, key, strict=True)):
        alive = None if live is None else live[batch]
        query_orders.append(group(q, None, metric_of(k, alive, len(k)), settings.dense_queries, gpu, launch))
        key_orders.append(group(k, alive, metric_of(q, None, len(k)), settings.exact_keys, gpu, launch))
    return torch.stack(query_orders), torch.stack(key_orders)


def _turns(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> Iterator[_Turn]:
    """As few as keep the scratch memory within its bounds. Each has whole groups of heads."""
    _, heads, query_count, size = query.shape
    _, key_heads, key_count, value_size = value.shape
    members, query_blocks = heads // key_heads, cdiv(query_count, BLOCK)
    table_row = members * whole_blocks(cdiv(key_count, BLOCK)) * BYTES_PER_CELL
    chunks = min(cdiv(query_blocks * table_row, MOST_TABLE_BYTES), query_blocks)
    blocks = cdiv(query_blocks, chunks)
    per_block = table_row + members * (BLOCK * (size + 12) + SHARES.value * value_size * 4)
    per_group = blocks * per_block + key_count * (size + 2 * value_size + 8)
    scratch = max(int(SCRATCH_SHARE * query.nbytes), LEAST_SCRATCH_BYTES)
    most = min(scratch // per_group, MOST_TABLE_BYTES // (blocks * table_row))
    groups = cdiv(key_heads, cdiv(key_heads, max(most, 1)))
    for number, first_row in enumerate(range(0, query_count, blocks * BLOCK)):
        rows = range(first_row, min(first_row + blocks * BLOCK, query_count))
        for first in range(0, key_heads, groups):
            yield _Turn(slice(first * members, (first + groups) * members), slice(first, first + groups), number, rows)


def _even(tensor: torch.Tensor) -> torch.Tensor:
    """Triton would compile a kernel again for a tensor that starts off a 16-byte boundary."""
    return tensor.clone() if tensor.storage_offset() % 4 else tensor
