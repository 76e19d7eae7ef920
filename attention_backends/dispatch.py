"""Takes a call to its backend. A shape seen before costs one look-up; a new one goes through the guard."""

from __future__ import annotations

import itertools
from time import monotonic
from typing import Any

import torch
from torch import Tensor, is_grad_enabled

from ..system.errors import UserError
from . import stores, tuned_tiles
from .auto import choice, measurements
from .call import Call
from .guard import incidents, trial
from .guard.incidents import RAISED, Incident
from .guard.watch import Watch, current
from .notices import log_once
from .plan import Plan, Request
from .validation import check_call

MAX_PLANS = 1024
# Outside a sampling run, a shape is checked again after this many calls, if this much time has passed too.
CHECK_EVERY, CHECK_SECONDS = 100, 10.0
BAD_INPUTS = (
    "Attention was given NaN or inf, so attention is not the cause of a black image. "
    "Look at the model's precision (try bf16 in place of fp16), its LoRAs and its other patches."
)

_plans: dict[tuple[Any, ...], Plan] = {}
_explained: set[str] = set()  # the backends whose incidents this process has reported
_turns = itertools.count()
_grounds: dict[torch.device, tuple[Any, ...]] = {}  # the stored state that each device's plans were made from


def attend(request: Request, call: Call) -> Tensor:
    """B, H, N, D in any layout."""
    signature = _signature(request, call)
    plan = _plans.get(signature)
    watch = current.watch
    if plan is None:
        return _attend_guarded(request, call, signature, watch)
    flag = overflow = None
    if watch is None:
        plan.uses += 1
        if not plan.uses % CHECK_EVERY and monotonic() - plan.checked_at >= CHECK_SECONDS:
            return _attend_guarded(request, call, signature, None, plan)
    elif watch.careful or _capturing(call):
        return _attend_guarded(request, call, signature, watch, plan)
    else:
        flag = watch.flag(signature[0])
        overflow = flag.overflow

    try:
        out = plan.launch(call, overflow)
    except Exception as error:
        if trial.passes_through(plan, error):
            raise
        trial.synchronize(call.query.device)  # If this fails too, any earlier kernel may be at fault.
        _after_catch(trial.blame(plan, call, error), call, watch)
    else:
        if watch and flag:
            watch.observe(plan, call, out, flag)
        return out
    return _attend_guarded(request, call, signature, watch)


def planned(request: Request, call: Call) -> Plan | None:
    """What serves this call, once it has been made."""
    return _plans.get(_signature(request, call))


def refresh(device: torch.device) -> None:
    """Drop the plans if what they rest on has changed, as after the tuner or a restore in another process."""
    try:
        own_config: object = tuned_tiles.own_config(device)
    except UserError as error:
        own_config = str(error)
    set_aside = {incident.key for incident in incidents.standing(device)}
    tuned = tuned_tiles.saved(device), measurements.tuned(device).entries(), own_config
    grounds = (stores.folder(device), set_aside, *tuned)
    if _grounds.get(device) != grounds:
        _grounds[device] = grounds
        _plans.clear()


def forget() -> None:
    _plans.clear()
    _explained.clear()
    _grounds.clear()


def _signature(request: Request, call: Call) -> tuple[Any, ...]:
    query, key, value, mask, causal, _, host, _, dropout = call
    return (
        query.device,
        request,
        query.shape,
        key.shape,
        value.shape,
        query.dtype,
        mask is not None and (mask.shape, mask.dtype, mask.device),
        causal,
        host,
        dropout,
        is_grad_enabled() and call.needs_gradients,
    )


def _attend_guarded(
    request: Request, call: Call, signature: tuple[Any, ...], watch: Watch | None, plan: Plan | None = None
) -> Tensor:
    """Check `plan` again, or without one find a plan that passes."""
    check_call(call)
    device = call.query.device
    if not call.query.numel() or not call.key.numel() or not call.value.numel():
        return torch.nn.functional.scaled_dot_product_attention(*call[:3], enable_gqa=call.grouped)
    if _capturing(call):  # A CUDA graph cannot wait for a check, and would outlive the flag.
        plan = plan or choice.choose(request, call, may_race=False)
        if watch:
            watch.count(plan)
        return plan.launch(call)

    overflow = watch.flag(device).overflow if watch else None
    known, turn = plan, watch.turn if watch else next(_turns)
    while True:
        if plan is None:
            plan = _choose(request, call, overflow)
            if trial.is_proved(plan, call):
                _adopt(plan, call, signature, watch)
                return attend(request, call)
        try:
            out, bad_inputs = trial.attempt(plan, call, overflow, turn)
            break
        except trial.Caught as caught:
            _after_catch(caught.incident, call, watch)
            plan = None

    plan.checked_at = monotonic()
    if plan is not known:
        _adopt(plan, call, signature, watch)
    if watch:
        watch.count(plan)
    if bad_inputs:
        _report_bad_inputs(watch)
    return out


def _choose(request: Request, call: Call, overflow: Tensor | None) -> Plan:
    try:
        return choice.choose(request, call, overflow)
    except choice.Refused:
        incidents.take_untold(call.query.device, request.backend)  # The error tells them.
        raise


def _adopt(plan: Plan, call: Call, signature: tuple[Any, ...], watch: Watch | None) -> None:
    _explain(plan, call.query.device, watch)
    refresh(call.query.device)
    if len(_plans) >= MAX_PLANS:
        _plans.clear()
    if trial.is_proved(plan, call):
        _plans[signature] = plan


def _capturing(call: Call) -> bool:
    return call.query.is_cuda and torch.cuda.is_current_stream_capturing()


def _report_bad_inputs(watch: Watch | None) -> None:
    if watch is None:
        log_once(BAD_INPUTS)
    elif watch.careful:
        watch.tell(BAD_INPUTS, None)
    else:  # An earlier, unchecked call may have spoiled them.
        watch.suspect = True


def _explain(plan: Plan, device: torch.device, watch: Watch | None) -> None:
    """Tell the user what led to this plan."""
    for incident in incidents.take_untold(device):
        _explained.add(incident.backend)
        if incident.backend == plan.backend.name and plan.tile:
            sequel = f"It goes on with the tile {plan.tile}."
        else:
            sequel = f"It is set aside, and the work goes on with {plan.backend.name}. {incident.way_back}"
        message = f"{incident.backend} {incident.happening}. {sequel}"
        if watch:
            watch.tell(message, incident.backend)
        else:
            log_once(message)
    if plan.note and plan.avoids not in _explained:
        log_once(plan.note)


def _after_catch(incident: Incident, call: Call, watch: Watch | None) -> None:
    _plans.clear()
    if watch:
        watch.caught_one = True
        watch.caught(call, incident)
        # What it returned earlier in this evaluation went unchecked.
        if incident.cause != RAISED and any(plan.backend.name == incident.backend for plan in watch.counts):
            watch.suspect = True
