"""What the guard has set aside, and why."""

from __future__ import annotations

import dataclasses
import threading
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from ...kernels.tile import Tile
from ...system.state import Store
from .. import stores
from ..call import Call
from ..names import HOST
from . import markers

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
        return self.cause != RAISED and self.backend != HOST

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
            f"or with `attention-pack tune --restore {self.backend}`."
        )

    @property
    def message(self) -> str:
        return f"{self.backend} {self.happening}. {self.way_back}"


_passing: dict[Path, dict[str, Incident]] = {}  # the incidents that end with this process, by the GPU's folder
_mutex = threading.RLock()


def standing(device: torch.device) -> list[Incident]:
    from ..registry import BACKENDS  # The backends ask this module what stands against them.

    with _mutex:
        for crash in markers.left_by_the_dead(stores.folder(device)):
            try:
                record(device, _parse(crash))
            except (TypeError, ValueError):
                continue
        stored = _store(device).entries().values()
        current = [one for one in stored if one.backend in BACKENDS and one.build == BACKENDS[one.backend].build()]
        return [*current, *_passing.get(stores.folder(device), {}).values()]


def against(backend: str, tile: Tile | None, call: Call) -> Incident | None:
    found = (
        incident
        for incident in standing(call.query.device)
        if incident.backend == backend and incident.tile in ("", str(tile)) and incident.kind in ("", call.kind)
    )
    return max(found, key=lambda incident: incident.whole, default=None)


def record(device: torch.device, incident: Incident) -> None:
    with _mutex:
        if incident.lasting:
            _store(device).put(incident.key, dataclasses.asdict(incident))
        else:
            _passing.setdefault(stores.folder(device), {})[incident.key] = incident


def take_untold(device: torch.device, backend: str | None = None) -> list[Incident]:
    """One incident for each backend that the user has not yet heard about: the widest, or else the first."""
    with _mutex:
        untold = [one for one in standing(device) if not one.told and backend in (None, one.backend)]
        for incident in untold:
            record(device, dataclasses.replace(incident, told=True))
    widest_first = sorted(untold, key=lambda incident: not incident.whole)
    return list({incident.backend: incident for incident in reversed(widest_first)}.values())


def clear(device: torch.device, backend: str | None) -> int:
    with _mutex:
        keys = [incident.key for incident in standing(device) if backend in (None, incident.backend)]
        _store(device).remove(keys)
        for key in keys:
            _passing.get(stores.folder(device), {}).pop(key, None)
    return len(keys)


def forget() -> None:
    _passing.clear()


def _store(device: torch.device) -> Store[Incident]:
    return stores.store(device, "set_aside", _parse)


def _parse(entry: Any) -> Incident:
    incident = Incident(**entry)
    if not all(isinstance(text, str) for text in dataclasses.astuple(incident)[:-1]):
        raise ValueError("an incident has a field of the wrong type")
    return incident
