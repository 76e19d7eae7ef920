"""One thing that a backend did wrong, and how much of the backend that costs."""

from __future__ import annotations

from dataclasses import dataclass

from ...system.command import pack_command
from ..names import HOST, LAST_RESORT

RAISED, WRONG, OVERFLOW, CRASHED = "raised", "wrong", "overflow", "crashed"


@dataclass(frozen=True)
class Incident:
    backend: str
    cause: str
    what: str  # completes "<backend> ...", as in "returned NaN"
    build: str = ""  # the backend's, at the time
    tile: str = ""  # "" stands for every tile
    kind: str = ""  # "" stands for every kind of call
    told: bool = False

    @property
    def key(self) -> str:
        return " | ".join(filter(None, (self.backend, self.tile, self.kind)))

    @property
    def whole(self) -> bool:
        return not self.tile and not self.kind

    @property
    def lasting(self) -> bool:
        """An error often comes from the set-up, such as a missing compiler, so each start tries again."""
        return self.cause != RAISED and self.backend not in (HOST, LAST_RESORT)

    @property
    def happening(self) -> str:
        circumstances = "; ".join(filter(None, (self.tile and f"tile {self.tile}", self.kind)))
        return f"{self.what} [{circumstances}]" if circumstances else self.what

    @property
    def way_back(self) -> str:
        if not self.lasting:
            return "It is tried again after a restart."
        return (
            "It comes back after a driver or package update, with Bring back in the Attention Pack panel, "
            f"or with `{pack_command('tune', '--restore', self.backend)}`."
        )

    @property
    def message(self) -> str:
        return f"{self.backend} {self.happening}. {self.way_back}"
