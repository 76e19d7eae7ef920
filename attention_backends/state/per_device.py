"""One object for each device, however the device is spelt."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

import torch

Kept = TypeVar("Kept")


class PerDevice(dict[torch.device, Kept]):
    def __init__(self, make: Callable[[torch.device], Kept]) -> None:
        self._make = make

    def __missing__(self, device: torch.device) -> Kept:
        if device.type == "cuda" and device.index is None:
            return self[torch.device("cuda", torch.cuda.current_device())]
        if device.type == "cpu" and device.index is not None:
            return self[torch.device("cpu")]
        return self.setdefault(device, self._make(device))
