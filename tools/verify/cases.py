"""Which calls the compile check makes for a target: each tile of a config, in each variant that Triton compiles."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace

from ...kernels import is_wide
from ...kernels.configs.config import KERNELS, SPARSE, Config, NoTiles, Row
from ...kernels.configs.config_file import load
from ...kernels.configs.tile import Tile
from ...kernels.configs.tile_choice import SHORT_SEQUENCE, pinned_32x16, short_tile
from ...system.gpu import RADEON_FAMILIES, Gpu

DTYPES = ("fp16", "bf16")
# One bool per key; an additive matrix; a bool matrix whose rows cannot be loaded as vectors; and a bias per key.
MASKS = ("none", "padding", "additive", "ragged", "bias")
MODEL_HEAD_SIZES = (40, 64, 80, 96, 128, 160, 256)
MOTION_HEAD_SIZES = (40, 80, 160)
USUAL_KEYS = 4096
SPILL_FREE_HEAD_SIZE = 128


@dataclass(frozen=True)
class Case:
    kernel: str
    head_size: int
    keys: int
    tile: Tile
    first_choice: bool
    dtype: str = "fp16"
    mask: str = "none"
    over_2gb: bool = False  # AMD's backend compiles other addressing for such tensors
    last_only: bool = False  # Of a sparse call's many kernels, compile only the one with the exact loop.

    @property
    def is_wide(self) -> bool:
        return is_wide(self.head_size)

    def must_not_spill(self, gpu: Gpu) -> bool:
        has_room = self.head_size <= SPILL_FREE_HEAD_SIZE or self.is_wide
        is_handed_over = self.kernel == "sage_int8" and self.mask != "none"
        return self.first_choice and gpu.family in RADEON_FAMILIES and has_room and not is_handed_over

    def __str__(self) -> str:
        size = ", over 2 GB" if self.over_2gb else ""
        return f"{self.kernel}, head size {self.head_size}, {self.tile}, {self.dtype}, mask {self.mask}{size}"


def plan_cases(
    gpu: Gpu,
    config: Config,
    kernels: Collection[str] = KERNELS,
    head_sizes: Collection[int] = (),
    quick: bool = False,
) -> list[Case]:
    """Every tile in every dtype and kind of mask. With `quick`, the tiles share out those variants among them."""
    variants = [(dtype, mask) for mask in MASKS for dtype in DTYPES]
    # Successive turns differ in both dtype and mask, and ten of them cover every pair.
    turns = itertools.cycle(variants[index] for index in (0, 5, 2, 7, 8, 1, 4, 3, 6, 9))
    cases = []
    for case, widest in _tiles(gpu, config, kernels, head_sizes):
        if case.kernel == SPARSE:
            cases += _sparse_cases(case, widest, quick)
        elif case.is_wide:  # It takes no mask.
            cases += [replace(case, dtype=dtype) for dtype in (DTYPES[1:] if quick else DTYPES)]
        elif not quick:
            cases += [replace(case, dtype=dtype, mask=mask) for dtype, mask in variants]
            if case.first_choice and gpu.vendor == "amd":
                cases += [replace(case, dtype=dtype, over_2gb=True) for dtype in DTYPES]
        elif widest:
            repeats = len(MASKS) if case.must_not_spill(gpu) else 1
            cases += [replace(case, dtype=dtype, mask=mask) for dtype, mask in itertools.islice(turns, repeats)]
    if "fa2" in kernels and not head_sizes and config is load(config.family):  # A user's file has no say in this tile.
        sizes = MOTION_HEAD_SIZES[:1] if quick else MOTION_HEAD_SIZES
        cases += [Case("fa2", size, SHORT_SEQUENCE, short_tile(gpu, size), first_choice=True) for size in sizes]
    return cases


def _sparse_cases(case: Case, widest: bool, quick: bool) -> list[Case]:
    """It takes key masks only, and they and 2 GB reach only the kernels that prepare."""
    if quick:
        return [replace(case, dtype="bf16", last_only=True)] if widest and case.first_choice else []
    whole = widest and case.first_choice
    return [replace(case, dtype="bf16", last_only=not whole), replace(case, mask="padding", last_only=not whole)]


def unsupported(config: Config, kernels: Collection[str] = KERNELS) -> dict[str, str]:
    """Why a kernel has no tiles, for each that lacks some."""
    return {kernel: row.unsupported for kernel in kernels for row in config.kernels.get(kernel, ()) if row.unsupported}


def _tiles(
    gpu: Gpu, config: Config, kernels: Collection[str], head_sizes: Collection[int]
) -> Iterator[tuple[Case, bool]]:
    """Each tile at its row's largest head size, or at those asked for (True); first choices at models' too (False)."""
    for kernel in kernels:
        for row in config.kernels.get(kernel, ()):
            for size in sorted(head_sizes or {row.max_head_size, *MODEL_HEAD_SIZES}):
                if not _serves(config, kernel, row, size):
                    continue
                widest = bool(head_sizes) or size == row.max_head_size
                pinned = pinned_32x16(gpu, size)[:1] if kernel == "sage" else ()
                tiles = dict.fromkeys((*row.tiles, *pinned)) if widest else row.tiles[:1]
                for tile in tiles:
                    yield Case(kernel, size, row.max_keys or USUAL_KEYS, tile, tile == row.tiles[0]), widest


def _serves(config: Config, kernel: str, row: Row, head_size: int) -> bool:
    try:
        return config.row(kernel, head_size, row.max_keys) is row
    except NoTiles:
        return False
