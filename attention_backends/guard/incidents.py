"""What the guard has set aside, and why. `standing` and `against` only read."""

from __future__ import annotations

import contextlib
import dataclasses
from pathlib import Path
from typing import Any

import torch

from ...kernels.configs.tile import Tile
from ...system import tritons
from ...system.gpu import detect
from ...system.state import DAMAGE, Store
from ..call import Call
from ..registry import BACKENDS
from ..state import stored
from . import device_state, markers
from .incident import Incident


def standing(device: torch.device) -> list[Incident]:
    state = device_state.of(device)
    with state.mutex:
        crashes = _current(_crashes(markers.crashes(marker_folder(device))))
        on_disk = _current(list(store(device).entries().values()))
        return list({**crashes, **on_disk, **state.passing_incidents}.values())


def against(backend: str, tile: Tile | None, call: Call) -> Incident | None:
    found = (
        incident
        for incident in standing(call.query.device)
        if incident.backend == backend and incident.tile in ("", str(tile)) and incident.kind in ("", call.kind)
    )
    return max(found, key=lambda incident: incident.whole, default=None)


def record(device: torch.device, incident: Incident) -> None:
    state = device_state.of(device)
    with state.mutex:
        if incident.lasting:
            store(device).put(incident.key, dataclasses.asdict(incident))
        else:
            state.passing_incidents[incident.key] = incident


def accusing(device: torch.device, crash: Incident, launch: str) -> contextlib.AbstractContextManager[None]:
    """If the process dies in here often enough, on the same `launch`, then `crash` stands."""
    note = {**dataclasses.asdict(crash), "launch": launch}
    return markers.marking(marker_folder(device), note, deaths_of_a_crash(device))


def deaths_of_a_crash(device: torch.device) -> int:
    """One, on a card that has frozen whole machines."""
    return 1 if tritons.at_risk_from_int8(detect(device)) else markers.DEATHS_OF_A_CRASH


def take_untold(device: torch.device, backend: str | None = None) -> list[Incident]:
    """One incident for each backend that the user has not yet heard about: the widest, or else the first."""
    with device_state.of(device).mutex:
        _store_crashes(device)
        untold = [one for one in standing(device) if not one.told and backend in (None, one.backend)]
        for incident in untold:
            record(device, dataclasses.replace(incident, told=True))
    widest_first = sorted(untold, key=lambda incident: not incident.whole)
    return list({incident.backend: incident for incident in reversed(widest_first)}.values())


def clear(device: torch.device, backend: str | None) -> int:
    state = device_state.of(device)
    with state.mutex:
        _store_crashes(device)
        cleared = [incident for incident in standing(device) if backend in (None, incident.backend)]
        store(device).remove(incident.key for incident in cleared if incident.lasting)
        for incident in cleared:
            state.passing_incidents.pop(incident.key, None)
    return len(cleared)


def store(device: torch.device) -> Store[Incident]:
    return stored.of(device).store("set_aside", _parse)


def marker_folder(device: torch.device) -> Path:
    return stored.of(device).folder / "launching"


def _store_crashes(device: torch.device) -> None:
    notes = markers.crashes(marker_folder(device))
    on_disk = _current(list(store(device).entries().values()))
    for key, crash in _current(_crashes(notes)).items():
        if key not in on_disk:
            record(device, crash)
    if notes and store(device).is_saved:
        markers.discard(marker_folder(device), notes)


def _crashes(notes: list[dict[str, Any]]) -> list[Incident]:
    found = []
    for note in notes:
        with contextlib.suppress(*DAMAGE):
            found.append(_parse({name: value for name, value in note.items() if name != "launch"}))
    return found


def _current(incidents: list[Incident]) -> dict[str, Incident]:
    """Those that are about the builds that are installed now."""
    return {one.key: one for one in incidents if one.backend in BACKENDS and one.build == BACKENDS[one.backend].build()}


def _parse(entry: Any) -> Incident:
    incident = Incident(**entry)
    if not all(isinstance(text, str) for text in dataclasses.astuple(incident)[:-1]):
        raise ValueError("an incident has a field of the wrong type")
    return incident
