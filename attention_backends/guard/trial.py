"""Runs a plan with every precaution: a crash marker, a wait for the GPU, and a check of the output."""

from __future__ import annotations

import contextlib
import dataclasses
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import stores
from ..auto.measurements import Bucket
from ..call import Call
from ..notices import logger
from ..outside import describe_error
from ..plan import Plan
from . import check, incidents, markers
from .incidents import CRASHED, OVERFLOW, RAISED, WRONG, Incident

LAST_RESORT = "sdpa_math"

_proved: set[tuple[Any, ...]] = set()


class Caught(Exception):
    """The backend misbehaved, and has been set aside."""

    def __init__(self, incident: Incident) -> None:
        super().__init__(incident.message)
        self.incident = incident


class Outcome(NamedTuple):
    out: Tensor
    bad_inputs: bool = False  # The output holds NaN or inf, and the backend is not to blame.


def is_proved(plan: Plan, call: Call) -> bool:
    return _first_use(plan, call) in _proved


def attempt(plan: Plan, call: Call, overflow: Tensor | None, turn: int = 0) -> Outcome:
    """Raises Caught."""
    backend, device = plan.backend, call.query.device
    synchronize(device)  # An earlier kernel's error must not be laid at this backend's door.
    with contextlib.ExitStack() as precautions:
        if not backend.trusted and not is_proved(plan, call):
            crash = _incident(plan, call, CRASHED, "was starting when the process ended, which looks like a crash")
            precautions.enter_context(markers.marking(stores.folder(device), dataclasses.asdict(crash)))
        try:
            out = plan.launch(call, overflow)
            synchronize(device)
        except Exception as error:
            if passes_through(plan, error):
                raise
            raise Caught(blame(plan, call, error)) from error

    wanted = (*call.query.shape[:3], call.value.shape[3])
    if not backend.trusted and (not isinstance(out, Tensor) or (out.shape, out.dtype) != (wanted, call.query.dtype)):
        raise Caught(_set_aside(plan, call, WRONG, "returned a result of the wrong shape or dtype"))
    if not math.isfinite(check.peak(out)):
        if backend.name == LAST_RESORT or call.dropout or check.inputs_are_bad(call):
            return Outcome(out, bad_inputs=True)
        raise Caught(_set_aside(plan, call, OVERFLOW, "returned NaN or inf for finite inputs"))
    if is_checkable(plan, call):
        reference = check.Reference(call, turn)
        if not reference.is_finite:
            return Outcome(out)
        if not reference.allows(error_size := reference.error(out), backend.precision):
            raise Caught(_set_aside(plan, call, WRONG, _describe_wrong(out, error_size)))
    _proved.add(_first_use(plan, call))
    return Outcome(out)


def _describe_wrong(out: Tensor, error: float) -> str:
    if check.peak(out) == 0:
        return "returned zeros"
    return f"returned wrong values, off by {error:.0%}" if error < 10 else "returned wrong values, far too large"


def is_checkable(plan: Plan, call: Call) -> bool:
    return not (plan.backend.trusted or call.dropout or call.query.dtype == torch.float64)


def passes_through(plan: Plan, error: Exception) -> bool:
    """Out-of-memory errors and the user's interrupt are the caller's to handle, and count against no backend."""
    return plan.backend.trusted or is_out_of_memory(error) or type(error).__name__ == "InterruptProcessingException"


def blame(plan: Plan, call: Call, error: Exception) -> Incident:
    """Set aside what raised this error. Raises if the GPU is lost with it, since no fallback can mend that."""
    try:
        synchronize(call.query.device)
    except RuntimeError:
        incident = _set_aside(plan, call, CRASHED, f"left the GPU unusable ({describe_error(error)})")
        raise RuntimeError(f"{incident.backend} {incident.happening}. Restart, and the run will avoid it.") from error
    logger.debug("Attention Pack: %s raised", plan.backend.name, exc_info=error)
    return _set_aside(plan, call, RAISED, f"failed ({describe_error(error)})")


def is_out_of_memory(error: BaseException) -> bool:
    # Triton's "out of resource: shared memory" is a tile's fault, and is not among these.
    words = ("out of memory", "can't allocate memory", "not enough memory", "alloc_failed")
    return isinstance(error, (torch.OutOfMemoryError, MemoryError)) or any(word in str(error).lower() for word in words)


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def forget() -> None:
    _proved.clear()


def _first_use(plan: Plan, call: Call) -> tuple[Any, ...]:
    return plan.backend, plan.tile, call.query.device, call.kind, Bucket.of(call)


def _incident(plan: Plan, call: Call, cause: str, what: str) -> Incident:
    """A fault costs one rung of the ladder. A crash, or a bad output from the last rung, costs the backend."""
    incident = Incident(plan.backend.name, cause, what, plan.backend.build())
    tile = str(plan.tile or "")
    if cause == CRASHED:
        return dataclasses.replace(incident, tile=tile) if plan.hand_set else incident
    return incident if plan.last_rung and cause != RAISED else dataclasses.replace(incident, tile=tile, kind=call.kind)


def _set_aside(plan: Plan, call: Call, cause: str, what: str) -> Incident:
    incident = _incident(plan, call, cause, what)
    incidents.record(call.query.device, incident)
    _proved.difference_update([use for use in list(_proved) if use[0] is plan.backend])
    return incident
