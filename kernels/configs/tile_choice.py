"""Which tiles a call starts from."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from ...system.gpu import Gpu
from .config_file import load
from .tile import Tile

SHORT_SEQUENCE = 32  # tokens
# Summing in fp16 takes a scaled copy of V. On an RTX 4090 that is calculated to pay from 700 queries a key on.
FP16_SUMS_QUERIES, FP16_SUMS_KEYS = 2048, 512


def ladder(family: str, kernel: str, head_size: int, keys: int | None = None) -> tuple[Tile, ...]:
    return load(family).ladder(kernel, head_size, keys)


def is_short(queries: int, keys: int) -> bool:
    return max(queries, keys) <= SHORT_SEQUENCE


def suited(tiles: Sequence[Tile], gpu: Gpu, queries: int, keys: int, has_pair_mask: bool) -> tuple[Tile, ...]:
    """Without those that sum in fp16, where that does not pay. `queries` are all that share a key head."""
    is_long = queries >= FP16_SUMS_QUERIES and keys >= FP16_SUMS_KEYS
    pays = gpu.halves_fp32_sums and is_long and not has_pair_mask
    return tuple(tile for tile in tiles if pays or not tile.fp16_sums) or tuple(tiles)


def short_tile(gpu: Gpu, head_size: int) -> Tile:
    """`fa2`'s tile for many short sequences, as in a motion module. Any tile of a ladder would be mostly padding."""
    if head_size <= (64 if gpu.vendor == "amd" else 160):
        return Tile(16, 16, warps=1, stages=1)
    return Tile(16, 16, warps=2 if head_size <= 96 else 4, stages=1, halved_head=gpu.vendor == "amd")


def pinned_32x16(gpu: Gpu, head_size: int) -> tuple[Tile, ...]:
    """The tuning that Radeon users patch into sageattention: the usual waves_per_eu first, then the other."""
    last = ladder(gpu.family, "sage", head_size)[-1]  # Raises where the kernel cannot run at all.
    if gpu.vendor != "amd":
        # The cap does for NVIDIA what waves_per_eu 4 does for AMD. Larger heads need more for their sums.
        return (Tile(32, 16, warps=2, stages=1, max_registers=128 if head_size <= 128 else 0),)
    # The patch says nothing on how V is stored or the head is split, so those follow the family's smallest tile.
    tile = Tile(32, 16, warps=2, stages=1, transposed_v=last.transposed_v, halved_head=last.halved_head)
    return tuple(dataclasses.replace(tile, waves_per_eu=hint) for hint in ((4, 3) if head_size <= 64 else (3, 4)))
