"""The slow way through: finds a plan whose output passes the guard, and tells the user what led to it."""

from __future__ import annotations

from collections.abc import Container, Hashable
from typing import Protocol

import torch
from torch import Tensor

from ..adapters.bases import torch_sdpa
from ..call import Call
from ..calls.input_errors import check_call
from ..calls.lse import exact_lse
from ..notices import log_once
from ..plan import Mishandled, Plan, Refused, Request
from . import checked_launch, device_state, incidents, staleness
from .checked_launch import Caught, OddInput, Outcome
from .incident import RAISED, Incident
from .messages import MODEL_ADVICE, NOT_THE_CAUSE
from .watch import Watch

MAX_PLANS = 1024
CALLS_AFTER_ODD_INPUT = 256  # are each checked: more than a model makes before it comes to that layer again
ODD_STREAK = 8  # After so many odd inputs in a row, a forward pass offers the backend only one call in so many.
BAD_INPUTS = f"Attention was given NaN or inf, {NOT_THE_CAUSE} {MODEL_ADVICE}"


class Chooser(Protocol):
    """Says which backend to try. `auto` asks the guard what is set aside, so the guard cannot import it."""

    def choose(self, request: Request, call: Call, may_race: bool = True) -> Plan: ...

    def stand_in(self, call: Call, passed_over: Container[str]) -> Plan: ...


def attend(
    chooser: Chooser, request: Request, call: Call, signature: Hashable, watch: Watch | None, plan: Plan | None
) -> Tensor | None:
    """Check `plan` again, or find one that passes. None: a plan that needs no check is now in the cache."""
    check_call(call)
    if not all(tensor.numel() for tensor in call.tensors):
        if call.lse is not None:
            call.lse.copy_(exact_lse(call))
        return torch_sdpa.run_empty(call)
    if call.query.is_cuda and torch.cuda.is_current_stream_capturing():  # A graph cannot wait for a check.
        plan = plan or chooser.choose(request, call, may_race=False)
        if watch:
            watch.count(plan, call)
        return plan.launch(call)

    if watch is None:
        device_state.of(call.query.device).make_flag()
    known = plan
    if plan is None:
        plan = _choose(chooser, request, call)
        if checked_launch.is_proved(plan, call):
            _adopt(plan, call, signature, watch)
            return None
    turn = watch.turn_for(call) if watch else next(device_state.of(call.query.device).turns)
    served, outcome = plan, None
    if watch and plan.odd_streak > ODD_STREAK and plan.odd_streak % ODD_STREAK and not request.strict:
        plan.odd_streak += 1
        served, outcome = _on_stand_in(chooser, plan, call, turn, watch)
    while outcome is None:
        try:
            served, outcome = plan, _within_memory(plan, call, turn)
        except Caught as caught:
            _after_catch(caught.incident, call, watch)
            plan = _choose(chooser, request, call)
            continue
        except OddInput as odd:
            _after_odd_input(request, plan, call, odd, watch)
        else:
            plan.doubts, plan.odd_streak = max(plan.doubts - 1, 0), 0
            plan.out_dtype = outcome.out.dtype
            break
        served, outcome = _on_stand_in(chooser, plan, call, turn, watch)

    if plan is not known:
        _adopt(plan, call, signature, watch)
    if watch:
        watch.count(served, call)
    if outcome.bad_inputs:
        _report_bad_inputs(watch)
    return outcome.out


def is_for_the_caller(plan: Plan, error: Exception) -> bool:
    return checked_launch.passes_through(plan, error) and not checked_launch.is_out_of_memory(error)


def after_error(plan: Plan, call: Call, error: Exception, watch: Watch | None) -> Plan | None:
    """For an error in an unchecked launch. Returns the plan if it is to be tried again."""
    if checked_launch.is_out_of_memory(error):
        return plan
    checked_launch.settle_after_error(call.query.device)  # If this fails too, any earlier kernel may be at fault.
    _after_catch(checked_launch.blame(plan, call, error), call, watch)
    return None


def _within_memory(plan: Plan, call: Call, turn: int) -> Outcome:
    """Out of memory, it goes on with half as many heads at a time, and the plan keeps the number that fits."""
    before, per_head = plan.max_pairs, call.query.shape[2] * call.key.shape[2]
    while True:
        try:
            outcome = checked_launch.attempt(plan, call, turn)
            break
        except Exception as error:
            heads = (plan.max_pairs or call.pairs) // per_head
            if isinstance(error, Caught) or not checked_launch.is_out_of_memory(error) or heads < 2:
                plan.max_pairs = before
                raise
        plan.max_pairs = (heads + 1) // 2 * per_head  # Only here has the error let go of the failed launch's tensors.
    if plan.max_pairs != before:
        note = f"Memory was short, so {plan.backend.name} works through the heads in groups."
        plan.note = plan.note if note in plan.note else f"{plan.note} {note}".lstrip()
        log_once(plan.note)
    return outcome


def _after_odd_input(request: Request, plan: Plan, call: Call, odd: OddInput, watch: Watch | None) -> None:
    name = plan.backend.name
    plan.doubts, plan.met_odd_input = CALLS_AFTER_ODD_INPUT, True
    plan.odd_streak += 1
    if watch:
        watch.caught_one = True
        watch.caught(call, name, odd.verdict.cause)
    if request.strict and request.backend == name:
        raise Mishandled(name, odd.verdict.what) from None


def _on_stand_in(chooser: Chooser, plan: Plan, call: Call, turn: int, watch: Watch | None) -> tuple[Plan, Outcome]:
    """This one call goes to a full-precision backend."""
    passed_over = {plan.backend.name}
    while True:
        other = chooser.stand_in(call, passed_over)
        other.fell_back = True
        other.note = (
            f"{plan.backend.name} gets some of these calls wrong, though it is right on plain inputs. "
            f"Those calls run on {other.backend.name}, and the rest stay."
        )
        try:
            outcome = _within_memory(other, call, turn)
        except Caught as caught:
            _after_catch(caught.incident, call, watch)
        except OddInput:
            passed_over.add(other.backend.name)
        else:
            _explain(other, call.query.device, watch)
            return other, outcome


def _choose(chooser: Chooser, request: Request, call: Call) -> Plan:
    try:
        return chooser.choose(request, call)
    except Refused:
        incidents.take_untold(call.query.device, request.backend)  # The error tells them.
        raise


def _adopt(plan: Plan, call: Call, signature: Hashable, watch: Watch | None) -> None:
    device = call.query.device
    _explain(plan, device, watch)
    staleness.drop_stale_plans(device)
    plans = device_state.of(device).plans
    if known := list(plans.values()):  # Or lengths that grow with every token would never come to a check.
        plan.uses = known[-1].uses
    if len(plans) >= MAX_PLANS:
        plans.clear()
    if plan.doubts or checked_launch.is_proved(plan, call):
        plans[signature] = plan


def _report_bad_inputs(watch: Watch | None) -> None:
    if watch is None:
        log_once(BAD_INPUTS)
    elif not watch.careful:  # An earlier, unchecked call may have spoiled them.
        watch.suspect = True
    elif watch.first_bad_call is None:
        watch.first_bad_call = watch.calls


def _explain(plan: Plan, device: torch.device, watch: Watch | None) -> None:
    """Tell the user what led to this plan."""
    explained = device_state.of(device).explained
    for incident in incidents.take_untold(device):
        explained.add(incident.backend)
        if incident.backend == plan.backend.name and plan.tile:
            sequel = f"It goes on with the tile {plan.tile}."
        else:
            sequel = f"It is set aside, and the work goes on with {plan.backend.name}. {incident.way_back}"
        message = f"{incident.backend} {incident.happening}. {sequel}"
        if watch:
            watch.tell(message, incident.backend)
        else:
            log_once(message)
    if plan.note and plan.avoids not in explained:
        log_once(plan.note)


def _after_catch(incident: Incident, call: Call, watch: Watch | None) -> None:
    staleness.drop_stale_plans(call.query.device)
    if watch:
        watch.caught_one = True
        watch.caught(call, incident.backend, incident.cause)
        # What it returned earlier in this pass went unchecked.
        if incident.cause != RAISED and any(plan.backend.name == incident.backend for plan in watch.counts):
            watch.suspect = True
