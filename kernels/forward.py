"""Runs one attention call on the bundled kernels: prepares the operands, then launches."""

from __future__ import annotations

import operator

import torch

from ..system.gpu import Gpu
from . import MAX_HEAD_SIZE, WIDE_SPAN, hopper, is_wide
from .common.specialization import Spec, launch_options, pair_stages, spec_for, uses_descriptors
from .configs.precision import Number, Precision, precision_of
from .configs.tile import Tile
from .dense.attention import attend
from .launcher import replay
from .launcher.dialect import TensorDescriptor
from .launcher.launch import INTERPRETING, Launch, on_device
from .launcher.watchdog import launch_shares
from .masking import masks
from .masking.block_mask import block_mask_of
from .operands.addressing import describe
from .operands.narrow import narrow
from .operands.quantize import quantize
from .operands.transpose import to_tiles
from .operands.values import Storage, sample_channel_scales, scale_values
from .wide.forward import attend_wide

ROW_ALIGNMENT = 8  # elements, which is 16 bytes
LONGEST_ROW_STRIDE = 2**31 // 256 - 256  # Offsets inside a tile are 32-bit.
SHORTEST_INTERVAL, SHORTEST_FP16_INTERVAL = 768, 1536  # keys. In fp16 most checks also shrink the sums.
MOST_INTERVALS = 16
NO_MASK_STRIDES: tuple[int, ...] = (0,) * 4
DTYPES = {
    Number.FP32: torch.float32,
    Number.BF16: torch.bfloat16,
    Number.FP16: torch.float16,
    Number.FP8: torch.float8_e4m3fn,
    Number.INT8: torch.int8,
}
NUMBERS = {dtype: number for number, dtype in DTYPES.items()}


def forward(
    kernel: str,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    mask: torch.Tensor | None,
    causal: bool,
    scale: float,
    tile: Tile,
    gpu: Gpu,
    overflow: torch.Tensor | None = None,
    launch: Launch = on_device,
    lse: torch.Tensor | None = None,
) -> torch.Tensor:
    """Attention by one of `config.DENSE_KERNELS`, on B,H,N,D views of one dtype and a 4-D mask or None.

    Returns a B,H,N,D view of B,N,H,D memory. `overflow`, one int32, is set to 1 if that holds NaN or inf.
    `lse`, contiguous float32 B,H,N, is filled with each row's log-sum-exp.
    """
    if query.is_cuda and query.get_device() != torch.cuda.current_device():
        with torch.cuda.device(query.device):
            return forward(kernel, query, key, value, mask, causal, scale, tile, gpu, overflow, launch, lse)
    replays = launch is on_device and not INTERPRETING
    # Most calls need none of the preparation below. Those that do are never recorded as they came.
    if replays and mask is None:
        out = replay.repeat((kernel, causal, scale, tile, gpu), (query, key, value, None, overflow, lse))
        if out is not None:
            return out
    dtype = query.dtype
    query_count = query.shape[2]
    value_size = value.shape[3]
    if causal and key.shape[2] > query_count:  # No query sees the later keys, so they must not count.
        key, value = key[:, :, :query_count], value[:, :, :query_count]
        mask = None if mask is None else mask[..., :query_count]
    if scale < 0:  # The kernel takes maxima before it scales.
        query, scale = -query, -scale
    if INTERPRETING:  # The interpreter's bf16 arithmetic is wrong.
        query, key, value = without_bf16(query), without_bf16(key), without_bf16(value)
        mask = None if mask is None else without_bf16(mask)
    if mask is not None:
        mask = masks.readable(mask, key.shape[2], tile)
    wide = is_wide(query.shape[3], value_size)
    query, key, value = (aligned(each, WIDE_SPAN if wide else ROW_ALIGNMENT) for each in (query, key, value))
    tensors = (query, key, value, mask, overflow, lse)
    settings = (kernel, causal, scale, tile, gpu)
    if wide:
        if kernel != "fa2" or causal or mask is not None:
            raise ValueError(f"heads above {MAX_HEAD_SIZE} channels run only on fa2, unmasked")
        as_fp16 = precision_for(kernel, query.dtype, tile, gpu).narrows_keys
        out = attend_wide(query, key, value, scale, tile, gpu, as_fp16, overflow, lse, launch)
    elif not replays or (mask is not None and mask.shape[1:3] != (1, 1)):
        out = _launch_kernels(kernel, causal, scale, tile, gpu, *tensors, launch)
    elif (out := replay.repeat(settings, tensors)) is None:
        out = replay.record(_launch_kernels, settings, tensors)
    if out.shape[3] != value_size:
        out = out[..., :value_size].transpose(1, 2).contiguous().transpose(1, 2)
    return out.to(dtype) if INTERPRETING else out


def _launch_kernels(
    kernel: str,
    causal: bool,
    scale: float,
    tile: Tile,
    gpu: Gpu,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    mask: torch.Tensor | None,
    overflow: torch.Tensor | None,
    lse: torch.Tensor | None,
    launch: Launch,
) -> torch.Tensor:
    """Unless the mask differs by head or query, this only allocates and launches, which `replay` relies on."""
    batches, heads, query_count, k_size = query.shape
    _, key_heads, key_count, v_size = value.shape
    out = query.new_empty_strided(
        (batches, heads, query_count, v_size), (query_count * heads * v_size, v_size, heads * v_size, 1)
    )

    tensors, precision = (query, key, value), precision_for(kernel, query.dtype, tile, gpu)
    on_hopper = tile.teams and hopper.takes(kernel, tensors, mask, causal, scale, gpu)
    block_mask = schedules = live = biases = None
    mask_strides, mask_rows, mask_aligned = NO_MASK_STRIDES, 0, False
    if mask is not None:
        is_pipelined = pair_stages(precision, tile, gpu, max(k_size, v_size)) > 0
        block_mask = block_mask_of(mask, key_heads, key_count, tile, launch, is_pipelined)
        mask_strides, mask_rows, mask_aligned, schedules, live, biases = block_mask
    schedule_strides = (0, 0, 0) if schedules is None else masks.broadcast_strides(schedules)[:3]

    query_scales = key_scales = channel_scales = value_scales = None
    tile_keys = tile.block_n if precision.eight_bit_values or tile.transposed_v else 0
    if precision.int8_scores:
        query, key, query_scales, key_scales, k_size = quantize(query, key, live, out, tile.block_n, launch, lse)
    elif precision.narrows_keys:
        key, key_scales = narrow(key, live, torch.float16, launch, per_channel=False, stages=tile.stages)
    narrow_type, reorder = DTYPES[precision.values], precision.eight_bit_values and gpu.vendor != "amd"
    if precision.tile_sums:
        channel_scales = sample_channel_scales(value, live, narrow_type, launch)
        value, value_scales = scale_values(
            value, live, channel_scales, Storage(narrow_type, tile.block_n, reorder), launch
        )
    elif precision.narrows_values:
        value, channel_scales = narrow(
            value, live, narrow_type, launch, per_channel=True, stages=tile.stages, tile_keys=tile_keys, reorder=reorder
        )
    elif tile_keys:
        value = to_tiles(value, live, tile_keys, launch)

    if on_hopper and (launch is not on_device or not INTERPRETING):  # The interpreter cannot run Gluon.
        from .hopper.forward import launch_hopper

        scales = (query_scales, key_scales)
        launch_hopper((query, key, value, out), scales, mask, block_mask, scale, tile, gpu, overflow, lse, launch)
        return out

    over_2gb = max(out.nbytes, value.nbytes) >= 2**31
    spec = spec_for(precision, tile, gpu, k_size, v_size, mask_rows, mask_aligned, over_2gb)
    descriptors = describe_tiles(key, value, spec) if uses_descriptors(tile, gpu) else (None, None)
    watched = overflow is not None  # Without a flag the kernel gets a stand-in, which saves compiling it twice.
    arguments = (
        query, key, value, out, *descriptors, query_scales, key_scales, channel_scales, value_scales,
        mask, schedules, live, biases, overflow if watched else out.view(torch.int32), lse,
        *query.stride()[:3], *key.stride()[:3], *value.stride()[:3],
        *mask_strides, *schedule_strides, *masks.live_strides(live),
        heads, heads // key_heads, query_count, key_count, 0 if causal else key_count,
        check_interval(key_count, tile, precision.values is Number.FP16), float(scale), int(watched),
    )  # fmt: skip
    programs = batches * heads * -(-query_count // tile.block_m)
    for first, count in launch_shares(programs, 2 * tile.block_m * key_count * (k_size + v_size), gpu):
        launch(attend, (count, 1, 1), (*arguments, first), {"SPEC": spec}, launch_options(tile, gpu))
    return out


def check_interval(key_count: int, tile: Tile, in_fp16: bool) -> int:
    """Tiles between two overflow checks. Each check costs a little on any input, and an overflow one interval."""
    intervals = min(max(key_count // (SHORTEST_FP16_INTERVAL if in_fp16 else SHORTEST_INTERVAL), 1), MOST_INTERVALS)
    return -(-key_count // (intervals * tile.block_n))


def precision_for(kernel: str, dtype: torch.dtype, tile: Tile, gpu: Gpu) -> Precision:
    # The interpreter gets bf16 as float32, and is exact in that.
    return precision_of(kernel, NUMBERS[dtype], tile, gpu, exact_fp32=INTERPRETING)


def without_bf16(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.float() if tensor.dtype == torch.bfloat16 else tensor


def aligned(tensor: torch.Tensor, size_multiple: int = ROW_ALIGNMENT) -> torch.Tensor:
    """The tensor itself if its rows can be loaded as vectors, as nearly all can. Else a copy, zero-padded."""
    stride_b, stride_h, stride_n, stride_d = tensor.stride()
    size = tensor.shape[3]
    if (
        stride_d == 1
        and (stride_b | stride_h | stride_n) % ROW_ALIGNMENT == 0
        and size % size_multiple == 0
        and tensor.data_ptr() % 16 == 0
        and stride_n <= LONGEST_ROW_STRIDE
    ):
        return tensor
    copy = tensor.new_zeros((*tensor.shape[:3], size + -size % size_multiple))
    copy[..., :size] = tensor
    return copy


def describe_tiles(key: torch.Tensor, value: torch.Tensor, spec: Spec) -> tuple[TensorDescriptor | None, ...]:
    keys, k_main, v_main = map(operator.index, (spec.block_n, spec.k_main, spec.v_main))
    if spec.v_tiled:
        return describe(key, keys, k_main), describe(value.view(*value.shape[:2], -1, keys), v_main, keys)
    return describe(key, keys, k_main), describe(value, keys, v_main)
