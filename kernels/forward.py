"""Runs one attention call on the bundled kernels: prepares the operands, then launches."""

from __future__ import annotations

from typing import Any

import torch
from triton.tools.tensor_descriptor import TensorDescriptor

from ..system.gpu import Gpu
from . import masks, replay
from .addressing import split_head
from .attention import attend
from .launch import INTERPRETING, Launch, on_device
from .narrow import narrow
from .quantize import DOT_DEPTH, quantize
from .tile import FAMILIES_WITH_DESCRIPTORS, Tile
from .transpose import to_tiles
from .watchdog import flops_per_launch

ROW_ALIGNMENT = 8  # elements, which is 16 bytes
LONGEST_ROW_STRIDE = 2**31 // 256 - 256  # Offsets inside a tile are 32-bit.
FAMILIES_WITHOUT_BF16_DOT = ("rdna2",)
NO_MASK_STRIDES = (0,) * 9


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
) -> torch.Tensor:
    """Attention by "fa2", "sage" or "sage_fp8", on B,H,N,D views of one dtype and a 4-D mask or None.

    Returns a B,H,N,D view of B,N,H,D memory. `overflow`, one int32, is set to 1 if that holds NaN or inf.
    """
    if query.is_cuda and query.get_device() != torch.cuda.current_device():
        with torch.cuda.device(query.device):
            return forward(kernel, query, key, value, mask, causal, scale, tile, gpu, overflow, launch)
    replays = launch is on_device and not INTERPRETING
    # Most calls need none of the preparation below. Those that do are never recorded as they came.
    if replays and mask is None:
        out = replay.repeat((kernel, causal, scale, tile, gpu), (query, key, value, None, overflow))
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
        query, key, value = _without_bf16(query), _without_bf16(key), _without_bf16(value)
        mask = None if mask is None else _without_bf16(mask)
    if mask is not None:
        mask = masks.readable(mask, key.shape[2], tile)
    tensors = (_aligned(query), _aligned(key), _aligned(value), mask, overflow)
    settings = (kernel, causal, scale, tile, gpu)
    if not replays or (mask is not None and mask.shape[1:3] != (1, 1)):
        out = _launch_kernels(*settings, *tensors, launch)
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
    launch: Launch,
) -> torch.Tensor:
    """Unless the mask differs by head or query, this only allocates and launches, which `replay` relies on."""
    batches, heads, query_count, k_size = query.shape
    _, key_heads, key_count, v_size = value.shape
    out = query.new_empty_strided(
        (batches, heads, query_count, v_size), (query_count * heads * v_size, v_size, heads * v_size, 1)
    )

    schedules = live = None
    mask_strides: tuple[int, ...] = NO_MASK_STRIDES
    mask_rows, mask_aligned = 0, False
    if mask is not None:
        strides, mask_rows, mask_aligned, schedules, live = masks.survey(mask, key_heads, key_count, tile, launch)
        mask_strides = (*strides, *masks.broadcast_strides(schedules)[:3], *masks.live_strides(live))

    query_steps = key_steps = value_scales = None
    fp8 = kernel == "sage_fp8"
    reorder = fp8 and gpu.vendor != "amd"
    tile_keys = tile.block_n if fp8 or tile.transposed_v else 0
    # The interpreter gets bf16 as float32, which takes the same path.
    needs_fp16 = query.dtype != torch.float16 and gpu.family in FAMILIES_WITHOUT_BF16_DOT
    if kernel != "fa2":
        query, key, query_steps, key_steps, k_size = quantize(query, key, live, out, tile.block_n, launch)
    elif needs_fp16:
        key, key_steps = narrow(key, live, torch.float16, launch, per_channel=False, stages=tile.stages)
    if fp8 or needs_fp16:
        narrow_type = torch.float8_e4m3fn if fp8 else torch.float16
        value, value_scales = narrow(
            value, live, narrow_type, launch, per_channel=True, stages=tile.stages, tile_keys=tile_keys, reorder=reorder
        )
    elif tile_keys:
        value = to_tiles(value, live, tile_keys, launch)

    # A descriptor fills a head up with zeros by itself, which measured faster than a head in two parts.
    described = tile.descriptors and gpu.family in FAMILIES_WITH_DESCRIPTORS
    halved = _halves_head(tile, gpu, k_size, mask is not None, max(out.nbytes, value.nbytes) >= 2**31)
    k_main, k_tail = split_head(k_size, 16 if kernel == "fa2" else DOT_DEPTH, not described, halved)
    v_main, v_tail = split_head(v_size, 16, not described, halved)
    key_descriptor = value_descriptor = None
    if described:
        key_descriptor = _describe(key, tile.block_n, k_main)
        if tile_keys:
            value_descriptor = _describe(value.view(batches, key_heads, -1, tile_keys), v_main, tile_keys)
        else:
            value_descriptor = _describe(value, tile.block_n, v_main)

    watched = overflow is not None  # Without a flag the kernel gets a stand-in, which saves compiling it twice.
    arguments = (
        query, key, value, out, key_descriptor, value_descriptor, query_steps, key_steps, value_scales,
        mask, schedules, live, overflow if watched else out.view(torch.int32),
        *query.stride()[:3], *key.stride()[:3], *value.stride()[:3], *mask_strides,
        heads, heads // key_heads, query_count, key_count, 0 if causal else key_count, float(scale), int(watched),
    )  # fmt: skip
    constants = {
        "BLOCK_M": tile.block_m,
        "BLOCK_N": tile.block_n,
        "K_SIZE": k_size,
        "K_MAIN": k_main,
        "K_TAIL": k_tail,
        "V_SIZE": v_size,
        "V_MAIN": v_main,
        "V_TAIL": v_tail,
        "V_TILED": bool(tile_keys),
        "MASK_ROWS": mask_rows,
        "MASK_ALIGNED": mask_aligned,
        "REORDER": reorder,
        "LAGGED": tile.lagged,
    }
    options: dict[str, Any] = {"num_warps": tile.warps, "num_stages": tile.stages}
    if gpu.vendor == "amd":
        options["waves_per_eu"] = tile.waves_per_eu
    else:
        options["maxnreg"] = tile.max_registers or None

    programs = batches * heads * -(-query_count // tile.block_m)
    flops_per_program = 2 * tile.block_m * key_count * (k_size + v_size)
    programs_per_launch = max(int(flops_per_launch(gpu)) // flops_per_program, 1)
    for first in range(0, programs, programs_per_launch):
        launch(attend, (min(programs_per_launch, programs - first), 1, 1), (*arguments, first), constants, options)
    return out


def _halves_head(tile: Tile, gpu: Gpu, head_size: int, masked: bool, over_2gb: bool) -> bool:
    """A mask and 64-bit addresses take registers that the best Radeon tiles do not have to spare."""
    if gpu.family == "rdna2" and (masked or over_2gb):
        return True
    if gpu.family in ("rdna3", "rdna3_5") and over_2gb and head_size <= 128:  # There each half holds its own addresses.
        return False
    return tile.halved_head


def _without_bf16(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.float() if tensor.dtype == torch.bfloat16 else tensor


def _aligned(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor itself if its rows can be loaded as vectors, as nearly all can. Else a copy, zero-padded."""
    stride_b, stride_h, stride_n, stride_d = tensor.stride()
    size = tensor.shape[3]
    if (
        stride_d == 1
        and (stride_b | stride_h | stride_n | size) % ROW_ALIGNMENT == 0
        and tensor.data_ptr() % 16 == 0
        and stride_n <= LONGEST_ROW_STRIDE
    ):
        return tensor
    copy = tensor.new_zeros((*tensor.shape[:3], size + -size % ROW_ALIGNMENT))
    copy[..., :size] = tensor
    return copy


def _describe(tensor: torch.Tensor, rows: int, columns: int) -> TensorDescriptor | None:
    strides = tensor.stride()
    return None if 0 in strides else TensorDescriptor(tensor, tensor.shape, strides, [1, 1, rows, columns])
