"""The kernel's entry, which lays out shared memory and gives the warps their roles, and its launch."""

from __future__ import annotations

import functools

import torch

from ...system.gpu import Gpu
from ..configs.tile import Tile
from ..launcher.dialect import tl
from ..launcher.launch import Launch, entry_point
from ..launcher.watchdog import launch_shares
from ..masking.block_mask import BlockMask
from ..masking.masks import LOG2_E, broadcast_strides, live_strides
from ..operands.addressing import describe, split_head
from . import CONSUMER_COUNT
from .consumer import Reports, Scales, consume
from .dialect import gl, gluon
from .jobs import CONSUMERS, ROWS, Jobs, Sizes, share_out
from .pipeline import Masking, Operands, Shared, allocate_addends, allocate_blocks, make_ring
from .producer import produce

CONSUMER_REGISTERS, PRODUCER_REGISTERS = (
    gl.constexpr(160),
    gl.constexpr(32),
)  # per thread: all that a multiprocessor has
NARROWEST = 64  # channels. Narrower heads are filled up with zeros, and share its kernel.


@functools.partial(entry_point, jit=gluon.jit)
def attend_hopper(
    query_descriptor: tl.tensor,
    key_descriptor: tl.tensor,
    value_descriptor: tl.tensor,
    out_descriptor: tl.tensor,
    query_scales: tl.tensor,
    key_scales: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    mask: tl.tensor,
    schedules: tl.tensor,
    live: tl.tensor,
    overflow: tl.tensor,
    lse: tl.tensor,
    key_b: tl.int64,
    key_h: tl.int64,
    key_n: tl.int32,
    value_b: tl.int64,
    value_h: tl.int64,
    value_n: tl.int32,
    mask_b: tl.int64,
    mask_h: tl.int64,
    mask_n: tl.int32,
    schedule_b: tl.int64,
    schedule_h: tl.int64,
    live_b: tl.int64,
    live_h: tl.int64,
    heads: tl.int32,
    group: tl.int32,
    query_count: tl.int32,
    key_count: tl.int32,
    softmax_scale: tl.float32,
    watched: tl.int32,
    first_block: tl.int32,
    whole_jobs: tl.int32,
    job_count: tl.int32,
    parts: tl.int32,
    STAGES: tl.constexpr,
) -> None:
    BIASED: gl.constexpr = mask is not None and mask.dtype.element_ty.is_floating()
    operands = Operands(query_descriptor, key_descriptor, value_descriptor, out_descriptor)
    shared = Shared(
        make_ring(query_descriptor, CONSUMERS, 1),
        make_ring(key_descriptor, STAGES, CONSUMERS),
        make_ring(value_descriptor, STAGES, CONSUMERS),
        allocate_addends(key_descriptor.block_shape[2], STAGES),
        allocate_blocks(out_descriptor, CONSUMERS),
    )
    masking = Masking(
        (mask, mask_b, mask_h, mask_n),
        (schedules, schedule_b, schedule_h),
        (live, live_b, live_h),
        (key, key_b, key_h, key_n),
        (value, value_b, value_h, value_n),
    )
    jobs, sizes = Jobs(first_block, whole_jobs, job_count, parts), Sizes(heads, group, query_count, key_count)
    scales, reports = Scales(softmax_scale, query_scales, key_scales), Reports(lse, overflow, watched)
    bias_unit = 1.0 / softmax_scale if key_scales is None else gl.to_tensor(LOG2_E)  # that of the products, or bits
    gl.warp_specialize(
        [
            (consume, (operands, shared, masking, jobs, sizes, scales, reports, 0, BIASED)),
            (consume, (operands, shared, masking, jobs, sizes, scales, reports, 1, BIASED)),
            (consume, (operands, shared, masking, jobs, sizes, scales, reports, 2, BIASED)),
            (produce, (operands, shared, masking, jobs, sizes, bias_unit, BIASED)),
        ],
        [4, 4, 1 if mask is None else 4],
        [CONSUMER_REGISTERS, CONSUMER_REGISTERS, PRODUCER_REGISTERS],
    )


def launch_hopper(
    tensors: tuple[torch.Tensor, ...],
    scales: tuple[torch.Tensor | None, ...],
    mask: torch.Tensor | None,
    block_mask: BlockMask | None,
    softmax_scale: float,
    tile: Tile,
    gpu: Gpu,
    overflow: torch.Tensor | None,
    lse: torch.Tensor | None,
    launch: Launch,
) -> None:
    """`tensors` are Q, K, V and the output. `scales` are those of INT8's Q and K."""
    query, key, value, out = tensors
    batches, heads, query_count, _ = query.shape
    _, key_heads, key_count, k_size = key.shape
    k_width, v_width = (split_head(each.shape[3], NARROWEST, in_parts=False)[0] for each in (key, value))
    heights, widths = (tile.block_m, tile.block_n, tile.block_n, tile.block_m), (k_width, k_width, v_width, v_width)
    masked: tuple[torch.Tensor | None, ...] = (None,) * 5
    mask_strides: tuple[int, ...] = (0,) * 7
    if block_mask:
        masked = (key, value, mask, block_mask.schedules, block_mask.live)
        mask_strides = (*block_mask.strides[:2], block_mask.strides[3], *broadcast_strides(block_mask.schedules)[:2])
        mask_strides += live_strides(block_mask.live)
    watched = overflow is not None
    arguments = (
        *map(describe, tensors, heights, widths), *scales, *masked, overflow if watched else out.view(torch.int32), lse,
        *key.stride()[:3], *value.stride()[:3], *mask_strides,
        heads, heads // key_heads, query_count, key_count, float(softmax_scale), int(watched),
    )  # fmt: skip
    rows, programs = CONSUMER_COUNT * ROWS.value, max(gpu.compute_units, 1)
    blocks = batches * heads * -(-query_count // rows)
    for first, count in launch_shares(blocks, 2 * rows * key_count * (k_size + value.shape[3]), gpu):
        jobs = share_out(first, count, programs)
        grid = (min(jobs.count, programs), 1, 1)
        launch(attend_hopper, grid, (*arguments, *jobs), {"STAGES": tile.stages}, {"num_warps": tile.warps})
