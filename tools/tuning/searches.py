"""What the tuner looks for: one tile for each kernel, head size and class of length."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from ...attention_backends.adapters import sparse_triton
from ...attention_backends.adapters.bases.bundled import config_family
from ...attention_backends.state import tuned_tiles
from ...kernels.configs import config, tile_choice
from ...kernels.configs.tile import Tile
from ...kernels.launcher.watchdog import flops_per_launch
from ...system.gpu import Gpu
from ..harness.session import Machine
from ..harness.workload import Workload

BACKEND_OF_KERNEL = {
    "fa2": "fa2_triton",
    "sage": "sage_triton",
    "sage_fp8": "sage_triton_fp8",
    "sage_int8": "sage_triton_int8",
    config.SPARSE: "sparse_triton",
}
PROMPT_KEYS, IMAGE_KEYS = 1024, 16_384  # Up to these many keys, and beyond, each class has its own tile.


@dataclass(frozen=True)
class Search:
    kernel: str
    workload: Workload
    ladder: tuple[Tile, ...]  # where it starts
    in_use: Tile  # what a winner has to beat
    start_from: str | None

    @property
    def backend(self) -> str:
        return BACKEND_OF_KERNEL[self.kernel]

    @property
    def topic(self) -> str:
        return " | ".join(filter(None, [self.kernel, self.workload.describe(), self.start_from]))

    def save(self, device: torch.device, tile: Tile) -> None:
        tuned_tiles.save(device, self.kernel, self.workload.head_size, tile, _max_keys(self.workload))


def plan_searches(
    workloads: Sequence[Workload], kernels: Sequence[str], machine: Machine, start_from: str | None
) -> list[Search]:
    """The first workload of each class stands for it."""
    chosen: dict[tuple[int, int | None], Workload] = {}
    for workload in workloads:
        is_short = tile_choice.is_short(workload.queries, workload.keys)  # Such calls have a tile of their own.
        if not (workload.dtype == "fp32" or is_short) or not machine.has_gpu:
            chosen.setdefault((workload.head_size, _max_keys(workload)), workload)
    searches = []
    for workload in chosen.values():
        for kernel in kernels:
            if BACKEND_OF_KERNEL[kernel] in machine.unavailable:
                continue
            if kernel == config.SPARSE and not _may_run_sparse(workload):
                continue
            sizes = workload.head_size, workload.keys
            own = tuned_tiles.ladder(torch.device(machine.device), kernel, *sizes)
            if ladder := (*own, *_shipped(config_family(machine.gpu), kernel, *sizes)):
                start = _shipped(start_from, kernel, *sizes) if start_from else ladder
                call = machine.gpu, workload.queries, workload.keys, workload.masking in ("pair bias", "full mask")
                start, ladder = tile_choice.suited(start, *call), tile_choice.suited(ladder, *call)
                searches.append(Search(kernel, workload, start, ladder[0], start_from))
    return searches


def lightened(workload: Workload, gpu: Gpu) -> Workload:
    """With fewer heads where a call would take long. The lengths, which decide between tiles, stay."""
    heads = int(workload.heads * flops_per_launch(gpu) / 2 / workload.flops)
    return replace(workload, heads=min(max(heads, 1), workload.heads))


def _may_run_sparse(workload: Workload) -> bool:
    is_long = workload.keys >= sparse_triton.FEWEST_KEYS and workload.queries >= sparse_triton.FEWEST_QUERIES
    return is_long and workload.masking in ("unmasked", "key mask")


def _shipped(family: str, kernel: str, head_size: int, keys: int) -> tuple[Tile, ...]:
    with contextlib.suppress(config.NoTiles):
        return tile_choice.ladder(family, kernel, head_size, keys)
    return ()


def _max_keys(workload: Workload) -> int | None:
    return next((limit for limit in (PROMPT_KEYS, IMAGE_KEYS) if workload.keys <= limit), None)
