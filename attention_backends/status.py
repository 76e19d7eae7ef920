"""The state of the backends on a device, as plain data. Nothing here launches a kernel."""

from __future__ import annotations

from collections.abc import Container
from typing import Any

import torch

from . import notices, outside
from .auto import measurements
from .backend import FULL, INT8
from .guard import device_state, incidents, staleness
from .names import AUTO, AUTO_QUANTIZED, check_name
from .registry import BACKENDS
from .state import stored, tuned_tiles

CHOICES = {
    AUTO: ("The fastest full-precision backend for this GPU and shape", FULL),
    AUTO_QUANTIZED: ("The fastest backend for this GPU and shape, the INT8 ones included", INT8),
}


def availability(device: torch.device, named: Container[str] = ()) -> list[dict[str, Any]]:
    """Every backend, in the order of BACKEND_NAMES. Imports Triton and the optional packages.

    One that the user has turned off, and has not `named`, is not imported: it counts as available if it is installed.
    """
    rows = [(name, description, precision, "", "", "") for name, (description, precision) in CHOICES.items()]
    for name, backend in BACKENDS.items():
        unasked = backend.is_turned_off() and name not in named and backend.build()
        reason = "" if unasked else backend.why_unavailable(device) or ""
        only_by_name = "" if reason else backend.why_only_by_name(device) or ""
        rows.append((name, backend.description, backend.precision, reason, backend.build(), only_by_name))
    fields = ("name", "description", "precision", "reason", "detail", "only_by_name")
    return [{**dict(zip(fields, row, strict=True)), "available": not row[3]} for row in rows]


def set_aside(device: torch.device) -> list[dict[str, Any]]:
    """`whole` is false where only a tile or a kind of call is set aside."""
    standing = incidents.standing(device)
    gone = {incident.backend for incident in standing if incident.whole}
    return [
        {"backend": incident.backend, "cause": incident.cause, "whole": incident.whole, "message": incident.message}
        for incident in standing
        if incident.whole or incident.backend not in gone
    ]


def restore(device: torch.device, name: str | None = None, for_good: bool = False) -> int:
    """Bring one backend back, or all. Returns how many incidents that cleared.

    Where that cannot be stored it holds for this process, or with `for_good` raises UserError.
    """
    if name is not None:
        check_name(name)
    cleared = incidents.clear(device, name)
    staleness.drop_stale_plans(device)
    if for_good:
        incidents.store(device).require_saved()
    return cleared


def tuning_state(device: torch.device) -> dict[str, Any]:
    tuned, raced = measurements.tuned(device).entries(), measurements.raced(device).entries()
    tiles = tuned_tiles.saved(device)
    sources = {"tuner": tuned or tiles, "shipped": measurements.shipped(device), "race": raced, "none": True}
    return {
        "source": next(source for source, present in sources.items() if present),
        "tuned_shapes": len(tuned),
        "tuned_tiles": len(tiles),
        "raced_shapes": len({timing.bucket for timing in raced.values()}),
        "when": max((timing.when for timing in tuned.values()), default=None),
    }


def forget() -> None:
    """Drop all that this process has learnt, as a restart would."""
    device_state.forget()
    stored.forget()
    outside.forget()
    notices.log_once.cache_clear()
