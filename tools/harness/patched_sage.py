"""The installed sageattention 1.0.6 at 32×16: what Radeon users get by editing its files, here without editing them."""

from __future__ import annotations

import functools
from collections.abc import Callable

import torch

from ...attention_backends.backend import Unsupported
from ...attention_backends.call import Call
from ...kernels.configs.tile import Tile
from ...kernels.configs.tile_choice import pinned_32x16
from ...system import packages
from ...system.gpu import Gpu
from .lineup import PATCHED_SAGE

VERSION = "1.0.6"  # Its private kernel is launched here, so no other release will do.


def unavailable() -> dict[str, str]:
    found = packages.installed_version("sageattention")
    return {} if found == VERSION else {PATCHED_SAGE: f"it needs sageattention {VERSION}, not {found or 'none'}"}


def prepare(call: Call, gpu: Gpu) -> Callable[[], torch.Tensor]:
    head_size = call.query.shape[3]
    if call.mask is not None or call.causal:
        raise Unsupported("it takes no mask")
    if head_size not in (64, 128) or call.value.shape[3] != head_size:
        raise Unsupported(f"it takes head sizes 64 and 128, not {head_size}")
    return functools.partial(_run, pinned_32x16(gpu, head_size)[0], call)


def _run(tile: Tile, call: Call) -> torch.Tensor:
    from sageattention.attn_qk_int8_per_block import _attn_fwd
    from sageattention.quant_per_block import per_block_int8

    query, key, value = call.query, call.key, call.value.half()
    batch, heads, queries, head_size = query.shape
    centred = key - key.mean(2, keepdim=True)  # The package does this in place, which would spoil other rows.
    q, q_scales, k, k_scales = per_block_int8(query, centred, tile.block_m, tile.block_n, call.scale)
    out = torch.empty(query.shape, dtype=query.dtype, device=query.device)
    strides = [stride for tensor in (q, k, value, out) for stride in tensor.stride()[:3]]
    options = {"num_warps": tile.warps, "num_stages": tile.stages}
    if tile.waves_per_eu:
        options["waves_per_eu"] = tile.waves_per_eu
    _attn_fwd[-(-queries // tile.block_m), heads, batch](
        q, k, value, q_scales, k_scales, out, *strides, queries, key.shape[2], heads, heads // key.shape[1],
        HEAD_DIM=head_size, BLOCK_M=tile.block_m, BLOCK_N=tile.block_n, STAGE=1, **options,
    )  # fmt: skip
    return out
