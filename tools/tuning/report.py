"""What a run of the tuner has done."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass, field
from typing import Any

from ...system.command import pack_command
from ...system.privacy import shareable_data
from ..harness.formatting import format_seconds, printable

FORMAT = "attention-pack-tuning"
FORMAT_VERSION = 1
RUNNING, DONE, OUT_OF_TIME, CANCELLED, FAILED = "running", "done", "out of time", "cancelled", "failed"
STARTING = "starting"  # what it is doing until it times something
MOST_REJECTED_SHOWN = 5


@dataclass(frozen=True)
class TileWinner:
    shape: str
    backend: str
    tile: str  # the fastest that the search found
    before: str  # the tile that was in use
    seconds: float
    before_seconds: float | None  # None: it failed, or its output was wrong
    replaces: bool

    def __str__(self) -> str:
        found = f"{self.backend} on {self.shape}: {self.tile} takes {format_seconds(self.seconds)}"
        if self.tile == self.before:
            return f"{found}, and was in use already"
        if self.before_seconds is None:
            return f"{found}, and replaces {self.before}, which did not work"
        speed = f"{self.before_seconds / self.seconds:.2f}x the speed of {self.before}"
        return f"{found}, {speed}, which {'it replaces' if self.replaces else 'stays'}"


@dataclass(frozen=True)
class BackendWinner:
    shape: str
    auto: str | None
    auto_quantized: str

    def __str__(self) -> str:
        return f"{self.shape}: auto runs {self.auto or 'its fallback'}, auto_quantized runs {self.auto_quantized}"


@dataclass
class TuningReport:
    budget: float
    state: str = RUNNING
    doing: str = STARTING
    elapsed: float = 0.0
    tried: int = 0
    resumed: int = 0  # candidates that earlier runs had tried
    machine: dict[str, str] = field(default_factory=dict)
    tiles: list[TileWinner] = field(default_factory=list)
    backends: list[BackendWinner] = field(default_factory=list)
    rejected: list[str] = field(default_factory=list)  # Tiles that do not work are part of any search.
    faults: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @property
    def winners(self) -> list[str]:
        return [*map(str, self.tiles), *map(str, self.backends)]

    @property
    def summary(self) -> str:
        work = f"Tried {self.tried} candidate{'s' * (self.tried != 1)} in {self.elapsed:.0f} s"
        work += f", after {self.resumed} in earlier runs" * bool(self.resumed)
        if self.state != DONE:
            return f"{work}. What was found is kept: tune again to go on from here."
        if self.faults:
            return f"{work}. Not everything worked: `{pack_command('doctor')}` looks for the cause."
        if self.resumed and not self.tried and self.doing == STARTING:
            return f"This GPU is tuned already. `{pack_command('tune', '--fresh')}` measures everything again."
        return f"{work}. The winners are in use from the next sampling run."

    def as_dict(self) -> dict[str, Any]:
        fields = {name: value for name, value in dataclasses.asdict(self).items() if name != "doing"}
        return shareable_data({"format": FORMAT, "version": FORMAT_VERSION, **fields})

    def as_text(self) -> str:
        rejected = self.rejected[:MOST_REJECTED_SHOWN]
        if more := len(self.rejected) - len(rejected):
            rejected.append(f"and {more} more, which --json lists")
        lines = [*self.notes]
        for heading, entries in {"Winners": self.winners, "Rejected": rejected, "Faults": self.faults}.items():
            lines += [f"{heading}:", *(f"  {entry}" for entry in entries)] if entries else []
        return "\n".join(map(printable, [*lines, f"{self.state.capitalize()}. {self.summary}"]))
