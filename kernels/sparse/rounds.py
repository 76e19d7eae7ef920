"""Makes the same launches several times over. Python takes far longer to prepare a launch than to start it."""

from __future__ import annotations

from collections.abc import Callable, Collection
from typing import Any

import torch

from ..launcher.device import on_index
from ..launcher.launch import INTERPRETING, Launch, on_device


def launch_rounds(rounds: int, plan: Callable[[Launch], None], launch: Launch, closing: Collection[Any] = ()) -> None:
    """`plan` runs once, before any of its launches starts. Every round works in the tensors that it allocated.

    After the rounds, the `closing` kernels start once more.
    """
    planned: list[tuple[Any, ...]] = []
    plan(lambda *each: planned.append(each))
    numbers = [*range(len(planned))] * rounds
    numbers += [number for number, (kernel, *_) in enumerate(planned) if kernel in closing]
    if launch is not on_device or INTERPRETING:
        for number in numbers:
            launch(*planned[number])
        return
    device = on_index(torch.cuda.current_device())
    stream = device.stream()
    bound = [(grid, *device.bind(kernel, *rest)) for kernel, grid, *rest in planned]
    for number in numbers:
        grid, function, values = bound[number]
        function.start(grid, stream, values)
