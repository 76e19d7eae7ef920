"""Runs an unmasked call on the wide kernels: head by head, in rectangles of queries and keys that share one scratch."""

from __future__ import annotations

import itertools
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...system.gpu import Gpu
from .. import WIDE_SPAN as SPAN
from ..common.specialization import has_no_matrix_unit, launch_options
from ..configs.tile import Tile
from ..launcher.dialect import INTERPRETING, tl
from ..launcher.launch import Launch
from ..launcher.watchdog import flops_per_launch
from .products import add_values, weigh_keys

LONGEST_SIDE = 8192  # of a rectangle, whose weights then take 128 MiB
SIDE_MULTIPLE = 256  # whole blocks of any tile, and whole spans
ROW_STAGGER = 64  # Rows a power of two apart would all fall into one set of the caches.


class WideSpec(NamedTuple):
    block_m: int
    depth: int
    transposed_v: bool
    threadwise_products: bool


def attend_wide(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    softmax_scale: float,
    tile: Tile,
    gpu: Gpu,
    as_fp16: bool,
    overflow: Tensor | None,
    lse: Tensor | None,
    launch: Launch,
) -> Tensor:
    """On aligned B,H,N,D views whose head sizes are multiples of SPAN. `as_fp16` scales the operands into fp16."""
    batches, heads, query_count, k_size = query.shape
    _, key_heads, key_count, v_size = value.shape
    out = query.new_empty(batches, query_count, heads, v_size).transpose(1, 2)
    spec = WideSpec(tile.block_m, min(tile.block_n, SPAN), tile.transposed_v, has_no_matrix_unit(gpu))
    constants = {"SPEC": spec if INTERPRETING else WideSpec(*map(tl.constexpr, spec))}
    options = launch_options(tile, gpu)

    side = _longest_side(max(k_size, v_size), gpu)
    height, width = _even_share(query_count, side), _even_share(key_count, side)
    weights = query.new_empty(height * width, dtype=torch.float16 if as_fp16 else query.dtype)
    peaks, carried, carried_peaks = (
        query.new_empty(count, dtype=torch.float32)
        for count in (2 * height * width // SPAN, height * v_size, 2 * height * v_size // SPAN)
    )
    if overflow is None:
        overflow = query.new_empty(1, dtype=torch.int32)

    for batch, head in itertools.product(range(batches), range(heads)):
        shared = head // (heads // key_heads)
        q, k, v, scales = _operands(query[batch, head], key[batch, shared], value[batch, shared], as_fp16, tile)
        for row, column in itertools.product(range(0, query_count, height), range(0, key_count, width)):
            rows, columns = min(height, query_count - row), min(width, key_count - column)
            blocks = -(-rows // tile.block_m)
            tensors = q[row:], k[column:], scales, weights, peaks
            arguments = (*tensors, q.stride(0), k.stride(0), rows, columns, k_size, float(softmax_scale))
            launch(weigh_keys, (blocks * -(-columns // SPAN), 1, 1), arguments, constants, options)

            results = out[batch, head, row:], None if lse is None else lse[batch, head, row:], overflow
            strides = v.stride(1 if tile.transposed_v else 0), out.stride(2)
            stage = int(column > 0), int(column + columns == key_count)
            sources = weights, peaks, v[column:], scales, carried, carried_peaks
            scalars = *strides, rows, columns, v_size, *stage
            launch(add_values, (blocks * v_size // SPAN, 1, 1), (*sources, *results, *scalars), constants, options)
        del q, k, v  # The next head's copies take their place.
    return out


def _longest_side(head_size: int, gpu: Gpu) -> int:
    within_watchdog = math.isqrt(int(flops_per_launch(gpu)) // (2 * head_size))
    return min(max(within_watchdog // SIDE_MULTIPLE, 1) * SIDE_MULTIPLE, LONGEST_SIDE)


def _even_share(count: int, most: int) -> int:
    """A thin last rectangle would leave most of the GPU idle."""
    return math.ceil(count / math.ceil(count / most) / SIDE_MULTIPLE) * SIDE_MULTIPLE


def _operands(q: Tensor, k: Tensor, v: Tensor, as_fp16: bool, tile: Tile) -> tuple[Any, ...]:
    """One head's Q, K and V as the kernels read them, and what each was divided by, or None."""
    dtype, (key_count, size) = torch.float16 if as_fp16 else v.dtype, v.shape
    if tile.transposed_v:
        values = v.new_zeros(size, key_count + -key_count % SPAN + ROW_STAGGER, dtype=dtype).T
    else:
        values = v.new_empty(v.shape, dtype=dtype) if as_fp16 else v
    if not as_fp16:
        if values is not v:
            values[:key_count] = v
        return q, k, values, None

    # Powers of two that bring each peak under 2^15, as `narrow.fp16_scale` gives them.
    largest = torch.stack([torch.linalg.vector_norm(each, math.inf) for each in (q, k, v)]).float()
    scales = (((largest.view(torch.int32) >> 23) - 14).clamp_(min=1) << 23).view(torch.float32)
    queries, keys = q.new_empty(q.shape, dtype=dtype), k.new_empty(k.shape, dtype=dtype)
    for source, divisor, target in zip((q, k, v), scales, (queries, keys, values[:key_count]), strict=True):
        torch.div(source, divisor, out=target)
    return queries, keys, values, scales
