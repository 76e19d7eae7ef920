"""Sparse attention's rounds of launches, through the launcher and HIP's interface."""

import torch

from attention_pack.kernels.launcher.launch import on_device
from attention_pack.kernels.sparse.rounds import launch_rounds

from .radeon_driver import RDNA4, emulated_machine
from .small_kernels import OPTIONS, SHAPE, ramp


def add_in_rounds(rounds):
    """In each round, the first launch adds a ramp to the second's result, and the second adds one to the first's."""
    with emulated_machine() as runtime:
        runtime.select(RDNA4)
        runtime.stream, runtime.launches = 2, []
        total = torch.zeros(70, dtype=torch.int64)

        def plan(launch):
            between = torch.empty_like(total)
            for out, base in ((between, total), (total, between)):
                launch(ramp, (2, 1, 1), (out, base, 70, 0, 0.0), {"SHAPE": SHAPE}, OPTIONS)

        launch_rounds(rounds, plan, on_device)
    return total, [launch.stream for launch in runtime.launches]
