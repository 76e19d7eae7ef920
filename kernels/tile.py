"""How one attention launch is cut up and scheduled."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Tile:
    block_m: int  # queries per program
    block_n: int  # keys per step
    warps: int
    stages: int
    waves_per_eu: int = 0  # AMD's occupancy hint; 0 leaves it to the compiler
    descriptors: bool = False  # load K and V through tensor descriptors (Hopper and later)
