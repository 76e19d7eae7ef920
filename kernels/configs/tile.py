"""How one attention launch is cut up and scheduled."""

from __future__ import annotations

from dataclasses import dataclass

from ...system.errors import UserError

FAMILIES_WITH_DESCRIPTORS = ("hopper", "blackwell", "rtx50")
CHOICES: dict[str, tuple[int, ...]] = {
    "block_m": (16, 32, 64, 128, 256),
    "block_n": (16, 32, 64, 128, 256),
    "warps": (1, 2, 4, 8, 16),
    "stages": (1, 2, 3, 4, 5, 6, 7, 8),
    "waves_per_eu": (0, 1, 2, 3, 4, 5, 6, 7, 8),
    "max_registers": (0, 96, 128, 168),
    "descriptors": (False, True),
    "transposed_v": (False, True),
    "halved_head": (False, True),
    "lagged": (False, True),
    "teams": (False, True),
    "fp16_sums": (False, True),
    "int8_values": (False, True),
}


@dataclass(frozen=True)
class Tile:
    block_m: int  # queries per program
    block_n: int  # keys per tile
    warps: int
    stages: int
    waves_per_eu: int = 0  # AMD's occupancy hint; 0 leaves it to the compiler
    descriptors: bool = False  # load K and V through tensor descriptors (Hopper and later)
    transposed_v: bool = False  # copy V with each tile transposed, for GPUs that cannot transpose as they load
    max_registers: int = 0  # NVIDIA's cap per thread, so that more programs run at once; 0 is none
    halved_head: bool = False  # multiply half of a head's channels at a time, which takes fewer registers
    lagged: bool = False  # start P·V a tile late, for GPUs whose products run beside other work (Hopper)
    teams: bool = False  # Hopper's own kernel, in which three consumer warpgroups each take a tile of this size
    fp16_sums: bool = False  # sum each tile's P·V in fp16, which a GeForce does at twice the rate
    int8_values: bool = False  # the sparse kernel's P·V in INT8

    def __post_init__(self) -> None:
        for name, choices in CHOICES.items():
            value = getattr(self, name)
            if type(value) is not type(choices[0]) or value not in choices:
                listed = ", ".join(str(choice).lower() for choice in choices)
                raise UserError(f"{name} is {value!r}; use one of {listed}")
        if self.teams and (self.block_m, self.block_n, self.warps, self.transposed_v) != (64, 128, 4, False):
            raise UserError("teams = true needs block_m = 64, block_n = 128 and warps = 4, and no transposed_v")

    def __str__(self) -> str:
        parts = [
            f"{self.block_m}x{self.block_n}",
            f"{self.warps} warp{'s' * (self.warps > 1)}",
            f"{self.stages} stage{'s' * (self.stages > 1)}",
        ]
        if self.waves_per_eu:
            parts.append(f"waves_per_eu {self.waves_per_eu}")
        if self.max_registers:
            parts.append(f"{self.max_registers} registers")
        if self.descriptors:
            parts.append("descriptors")
        if self.transposed_v:
            parts.append("transposed V")
        if self.halved_head:
            parts.append("halved head")
        if self.lagged:
            parts.append("lagged")
        if self.teams:
            parts.append("teams")
        if self.fp16_sums:
            parts.append("fp16 sums")
        if self.int8_values:
            parts.append("INT8 P·V")
        return ", ".join(parts)
