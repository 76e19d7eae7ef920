"""Which GPU a torch device is."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Gpu:
    vendor: str  # "nvidia", "amd", or "none" for the CPU
    name: str
    arch: str  # "sm90", "gfx1100" or "cpu"
    family: str  # names a file in kernels/configs
    shared_memory: int  # bytes that one program may use
    compute_units: int
