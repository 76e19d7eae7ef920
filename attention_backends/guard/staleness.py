"""Keeps a device's plans true to what is stored, which the tuner or a restore may change from another process."""

from __future__ import annotations

import torch

from ...system.errors import UserError
from ..state import stored, tuned_tiles
from . import device_state, incidents


def drop_stale_plans(device: torch.device) -> None:
    state, disk = device_state.of(device), stored.of(device)
    try:
        own_config: object = tuned_tiles.own_config(device)
    except UserError as error:
        own_config = str(error)
    with state.mutex:
        set_aside = {incident.key for incident in incidents.standing(device)}
        grounds = (disk.folder, set_aside, tuned_tiles.saved(device), disk.entries_seen("tuned"), own_config)
        if state.grounds != grounds:
            state.grounds = grounds
            state.plans.clear()
