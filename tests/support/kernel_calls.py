"""Calls the bundled kernels directly, so that no fallback can answer for them."""

import dataclasses

import pytest
import torch

from attention_pack.kernels.configs import config, tile_choice
from attention_pack.kernels.configs.tile import Tile
from attention_pack.kernels.forward import forward
from attention_pack.system.gpu import detect

KERNELS = ("fa2", "sage", "sage_fp8", "sage_int8", "fa2+fp16_sums")
TOLERANCE = {"fa2": 0.005, "sage": 0.02, "sage_fp8": 0.055, "sage_int8": 0.025}
TOLERANCE |= {f"{kernel}+fp16_sums": most for kernel, most in TOLERANCE.items()}
INTERPRETED_TILE = Tile(64, 64, warps=4, stages=1)


def normal(device, queries, keys, size=64, *, batches=1, heads=2, key_heads=None, dtype=torch.float16, seed=0):
    """Q, K and V as B,H,N,D views of ComfyUI's B,N,H,D memory."""
    generator = torch.Generator().manual_seed(seed)
    shapes = [(batches, queries, heads, size), *[(batches, keys, key_heads or heads, size)] * 2]
    return [torch.randn(shape, generator=generator).to(device, dtype).transpose(1, 2) for shape in shapes]


def ladder_here(device, kernel, size, keys=None):
    try:
        return tile_choice.ladder(detect(device).family, kernel, size, keys)
    except config.NoTiles as reason:
        pytest.skip(str(reason))


def run(kernel, q, k, v, mask=None, causal=False, scale=None, *, tile=None, gpu=None, **options):
    """With the first tile of this GPU's ladder that sums as `kernel` says, unless one is given."""
    kernel, _, sums = kernel.partition("+")
    if tile is None:
        tiles = ladder_here(q.device, kernel, q.shape[3]) if q.is_cuda else [INTERPRETED_TILE]
        tile = next((each for each in tiles if each.fp16_sums == bool(sums)), tiles[-1])
    if sums:
        tile = dataclasses.replace(tile, fp16_sums=True)
    if q.is_cuda:
        ladder_here(q.device, kernel, 64)
    scale = q.shape[3] ** -0.5 if scale is None else scale
    return forward(kernel, q, k, v, mask, causal, scale, tile, gpu or detect(q.device), **options)
