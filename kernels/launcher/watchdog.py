"""How much work one launch may hold. Windows resets a GPU that is busy with one launch for two seconds."""

from __future__ import annotations

from ...system.gpu import Gpu

# Per compute unit, and a tenth of a second or less at the datasheet's fp16 rate of each family's slowest
# member. The margin is for bad tiles and throttling; a smaller one would leave units idle between launches.
CAUTIOUS_FLOPS = 2e10
FLOPS_BY_FAMILY = {
    "rdna3": 1e11,
    "rdna3_5": 1e11,
    "rdna4": 1e11,
    "cdna": 1e11,
    "ampere": 7e10,
    "ada": 7e10,
    "blackwell": 1e11,
    "rtx50": 1e11,
    "hopper": 5e11,
}


def flops_per_launch(gpu: Gpu) -> float:
    return FLOPS_BY_FAMILY.get(gpu.family, CAUTIOUS_FLOPS) * max(gpu.compute_units, 1)


def launch_shares(programs: int, flops_per_program: int, gpu: Gpu) -> list[tuple[int, int]]:
    """The first program and the count of each launch, so that none is long enough for Windows to reset the GPU."""
    most = max(int(flops_per_launch(gpu)) // flops_per_program, 1)
    return [(first, min(most, programs - first)) for first in range(0, programs, most)]
