"""Keeps a device's plans true to what is stored, which the tuner or a restore may change from another process."""

from __future__ import annotations

import torch

from ...system.errors import UserError
from .. import device_state, tuned_tiles
from . import incidents


def drop_stale_plans(device: torch.device) -> None:
    state = device_state.of(device)
    try:
        own_config: object = tuned_tiles.own_config(device)
    except UserError as error:
        own_config = str(error)
    with state.mutex:
        set_aside = {incident.key for incident in incidents.standing(device)}
        grounds = (state.folder, set_aside, tuned_tiles.saved(device), state.entries_seen("tuned"), own_config)
        if state.grounds != grounds:
            state.grounds = grounds
            state.plans.clear()
