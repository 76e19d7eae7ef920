"""Launches a plan with every precaution, and decides who is to blame if that goes wrong."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from ..call import Call
from ..calls import timer
from ..calls.bucket import Bucket
from ..names import LAST_RESORT
from ..notices import logger
from ..outside import describe_error
from ..plan import Plan, plan_with
from . import device_state, incidents, plain_inputs
from .incident import CRASHED, RAISED, Incident
from .verdict import MISSHAPEN, Verdict, judge

DIED = "was starting when the process ended, twice, which looks like a crash"
DIED_ONCE = "was starting when the process or the machine went down, and on this GPU once is enough"


class Caught(Exception):
    """The backend misbehaved, and has been set aside."""

    def __init__(self, incident: Incident) -> None:
        super().__init__(incident.message)
        self.incident = incident


class OddInput(Exception):
    """The backend got this call wrong, but gets plain inputs right. Nothing has been set aside."""

    def __init__(self, verdict: Verdict) -> None:
        super().__init__(verdict.what)
        self.verdict = verdict


class Outcome(NamedTuple):
    out: Tensor
    bad_inputs: bool = False  # The output holds NaN or inf, and the backend is not to blame.


def is_proved(plan: Plan, call: Call) -> bool:
    return _first_use(plan, call) in device_state.of(call.query.device).proved


def attempt(plan: Plan, call: Call, turn: int = 0) -> Outcome:
    """Raises Caught or OddInput."""
    settle(call.query.device)  # An earlier kernel's error must not be laid at this backend's door.
    try:
        out, verdict = _launch(plan, call, turn)
        if not verdict.cause:
            if not verdict.bad_inputs and (verdict.error is not None or not plan.compared):
                device_state.of(call.query.device).proved.add(_first_use(plan, call))
            return Outcome(out, verdict.bad_inputs)
        del out
        is_guilty = verdict.what == MISSHAPEN or (_is_time_to_probe(plan) and _is_broken(plan, call, turn, verdict))
        if not is_guilty and plan.backend.name == LAST_RESORT:  # No backend would do better.
            return Outcome(plan.launch(call), bad_inputs=verdict.error is None)
    except Exception as error:
        if passes_through(plan, error):
            raise
        raise Caught(blame(plan, call, error)) from error
    if not is_guilty:
        raise OddInput(verdict)
    incident = _incident(plan, call, verdict.cause, verdict.what)
    if plan.last_rung and _fails_other_kinds(plan, call):
        incident = dataclasses.replace(incident, tile="", kind="")
    raise Caught(_set_aside(incident, call))


@contextlib.contextmanager
def marked(plan: Plan, call: Call) -> Iterator[None]:
    """Around a first launch, until the GPU has finished it. If the process dies in here, the next start will know."""
    device = call.query.device
    crash = _incident(plan, call, CRASHED, DIED if incidents.deaths_of_a_crash(device) > 1 else DIED_ONCE)
    with contextlib.ExitStack() as precautions:
        if crash.lasting and not is_proved(plan, call):
            precautions.enter_context(incidents.accusing(device, crash, " | ".join(_first_use(plan, call))))
        yield
        settle(device)


def _launch(plan: Plan, call: Call, turn: int) -> tuple[Tensor, Verdict]:
    if call.lse is not None:  # What an earlier backend left there must not pass for this one's.
        call.lse.detach().fill_(torch.nan)
    with marked(plan, call):
        out = plan.launch(call)
    return out, judge(call, out, plan.backend.tolerance(call) if plan.compared else None, turn)


def _is_time_to_probe(plan: Plan) -> bool:
    """A backend that was cleared is probed again only while it gets every call wrong, and ever more rarely."""
    return not plan.met_odd_input or plan.odd_streak.bit_count() == 1


def _is_broken(plan: Plan, call: Call, turn: int, verdict: Verdict) -> bool:
    """Whether it fails on plain inputs too, or fails only now and then. Either way the input is not the cause."""
    if _launch(plan, plain_inputs.like(call), turn)[1].cause:
        return True
    again = _launch(plan, call, turn)[1]
    # An error that was near the limit may fall on either side of it.
    return not again.cause and (verdict.error is None or 2 * (again.error or 0) < verdict.error)


def _fails_other_kinds(plan: Plan, call: Call) -> bool:
    backend = plan.backend
    with contextlib.suppress(Exception):  # The backend is guilty already, and an error here proves no more.
        other = plain_inputs.unlike(call)
        if not backend.refusals(other):
            return bool(_launch(plan_with(backend, other, backend.tiles(other)[0]), other, 0)[1].cause)
    return False


def passes_through(plan: Plan, error: Exception) -> bool:
    """Out-of-memory errors and the user's interrupt are the caller's to handle, and count against no backend."""
    return plan.backend.name == LAST_RESORT or is_out_of_memory(error) or is_interrupt(error)


def is_interrupt(error: BaseException) -> bool:
    return type(error).__name__ == "InterruptProcessingException"


def blame(plan: Plan, call: Call, error: Exception) -> Incident:
    """Set aside what raised this error. Raises if the GPU is lost with it, since no fallback can mend that."""
    try:
        settle_after_error(call.query.device)
    except RuntimeError:
        incident = _set_aside(_incident(plan, call, CRASHED, f"left the GPU unusable ({describe_error(error)})"), call)
        raise RuntimeError(f"{incident.backend} {incident.happening}. Restart, and the run will avoid it.") from error
    logger.debug("Attention Pack: %s raised", plan.backend.name, exc_info=error)
    return _set_aside(_incident(plan, call, RAISED, f"failed ({describe_error(error)})"), call)


def is_out_of_memory(error: BaseException) -> bool:
    # Triton's "out of resource: shared memory" is a tile's fault, and is not among these.
    words = ("out of memory", "can't allocate memory", "not enough memory", "alloc_failed")
    return isinstance(error, (torch.OutOfMemoryError, MemoryError)) or any(word in str(error).lower() for word in words)


def settle(device: torch.device) -> None:
    """Raises any error that the device still holds.

    On some ROCm wheels a fused SDPA call returns, a wait says nothing, and only the next launch raises.
    """
    timer.synchronize(device)
    torch.ones(1, device=device).add_(1)


def settle_after_error(device: torch.device) -> None:
    """An error of that kind is raised once. A lost GPU raises every time."""
    try:
        settle(device)
    except RuntimeError:
        settle(device)


def _first_use(plan: Plan, call: Call) -> tuple[str, ...]:
    return plan.backend.name, plan.backend.build(), str(plan.tile or ""), call.kind, str(Bucket.of(call))


def _incident(plan: Plan, call: Call, cause: str, what: str) -> Incident:
    """A fault costs one tile for one kind of call. A crash costs the backend, unless the tile was set by hand."""
    incident = Incident(plan.backend.name, cause, what, plan.backend.build())
    tile = str(plan.tile or "")
    if cause == CRASHED:
        return dataclasses.replace(incident, tile=tile) if plan.hand_set else incident
    return dataclasses.replace(incident, tile=tile, kind=call.kind)


def _set_aside(incident: Incident, call: Call) -> Incident:
    incidents.record(call.query.device, incident)
    proved = device_state.of(call.query.device).proved
    proved.difference_update([use for use in list(proved) if use[0] == incident.backend])
    return incident
