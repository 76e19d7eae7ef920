"""Which runtime serves a GPU."""

from __future__ import annotations

from .cuda import Cuda
from .hip import Hip, Zluda
from .runtime import Runtime


def open_runtime(index: int, vendor: str, zluda: bool) -> Runtime:
    import torch

    if zluda:
        return Zluda(index)
    return Hip(index, torch.version.hip) if vendor == "amd" else Cuda(index)
