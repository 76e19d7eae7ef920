"""Makes the same launches several times over. Python takes far longer to prepare a launch than to start it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from ..launch import INTERPRETING, Launch, on_device
from ..launcher.device import on_index


def launch_rounds(rounds: int, plan: Callable[[Launch], None], launch: Launch) -> None:
    """`plan` runs once, before any of its launches starts. Every round works in the tensors that it allocated."""
    planned: list[tuple[Any, ...]] = []
    plan(lambda *each: planned.append(each))
    if launch is not on_device or INTERPRETING:
        for each in planned * rounds:
            launch(*each)
        return
    device = on_index(torch.cuda.current_device())
    stream = device.stream()
    bound = [(grid, *device.bind(kernel, *rest)) for kernel, grid, *rest in planned]
    for grid, function, values in bound * rounds:
        function.start(grid, stream, values)
