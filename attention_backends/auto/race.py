"""Times the backends against each other on a slice of a real call."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterable, Sequence

from ...system import activity, state
from ..backend import Backend, Unsupported
from ..call import Call
from ..calls import pieces, timer
from ..calls.bucket import Bucket
from ..guard import checked_launch
from ..notices import log_once
from ..outside import describe_error
from ..plan import Plan, pairs_per_launch
from ..state import stored
from . import measurements
from .ladder import plan_for

BUDGET_SECONDS = 2.0  # which leaves a second of the promised three for the first launches and their checks
PATIENCE_SECONDS = 10.0  # with another process's race. Raylight gives up on a worker after a minute.
ROUNDS = 11
SAMPLE_SECONDS = 0.005  # Shorter calls are queued several at a time, as a model queues them.
MOST_REPEATS = 64
LAUNCH_SHARE = 6  # The slice is this part of the longest launch: some 15 ms at a GPU's full rate.
SAFETY = 1.5  # A sample is started only if it would end in time though it took this much longer than the last.


def ranking(backends: Sequence[Backend], call: Call) -> list[str]:
    """The names of those that take the call and get it right, fastest first.

    A ranking is stored for the backends that finished. One that dropped out gets its chance at the next new plan.
    """
    entrants = [backend for backend in backends if takes(backend, call)]
    if len(entrants) < 2:
        return [backend.name for backend in entrants]
    store, bucket = measurements.raced(call.query.device), Bucket.by_content(call)
    if (timing := store.entries().get(key := _key(bucket, entrants))) and len(timing.seconds) == len(entrants):
        return timing.fastest_first
    if timing:  # Version 0.1.0 stored it under all who entered.
        store.remove([key])
    with activity.announced(f"Racing {len(entrants)} backends on {bucket}. The winner is kept for later runs."):
        return _raced(entrants, bucket, slice_of(call))


def _raced(entrants: list[Backend], bucket: Bucket, sample: Call) -> list[str]:
    store = measurements.raced(sample.query.device)
    plans = [plan for backend in entrants if (plan := _qualify(backend, sample))]
    with contextlib.ExitStack() as turn:
        # Workers on like GPUs come here together. One races, and the others take its result.
        with contextlib.suppress(OSError):
            turn.enter_context(state.locked(store.path.with_name("racing.lock"), PATIENCE_SECONDS))
        timing = store.entries().get(_key(bucket, (plan.backend for plan in plans)))
        if timing and len(timing.seconds) == len(plans):
            return timing.fastest_first
        seconds = _race(plans, sample)
        key = _key(bucket, (backend for backend in entrants if backend.name in seconds))
        return store.put_first(key, measurements.entry(bucket, seconds)).fastest_first if seconds else []


def _key(bucket: Bucket, backends: Iterable[Backend]) -> str:
    """A backend that is installed, updated or brought back makes a new key, and so a new race."""
    return f"{bucket} {stored.digest([(backend.name, backend.build()) for backend in backends])}"


def takes(backend: Backend, call: Call) -> bool:
    try:
        plan_for(backend, call)
    except Unsupported:
        return False
    return True


def _race(plans: list[Plan], sample: Call) -> dict[str, float]:
    times: dict[Plan, list[float]] = {plan: [] for plan in plans}
    slowest = spent = 0.0
    for _ in range(ROUNDS):
        for plan, own in list(times.items()):
            expected = own[-1] if own else slowest
            repeats = min(max(int(SAMPLE_SECONDS / expected), 1), MOST_REPEATS) if own else 1
            launches = repeats + (repeats > 1)  # The timer makes one more.
            if spent + SAFETY * launches * expected > BUDGET_SECONDS:
                continue
            try:
                own.append(timer.seconds_per_call(functools.partial(plan.launch, sample), sample.query.device, repeats))
            except Exception as error:  # If the call itself fails too, the guard hears of it then.
                _tell_of_dropout(plan.backend, describe_error(error))
                del times[plan]
                continue
            slowest, spent = max(slowest, own[-1]), spent + launches * own[-1]
    # Whatever else the machine does can only add time. One that there was no time for goes last.
    return {plan.backend.name: min(own, default=slowest) for plan, own in times.items()}


def slice_of(call: Call) -> Call:
    """Heads go first, so that the preparation of K keeps its share of the time. Every key stays."""
    limit = pairs_per_launch(call) // LAUNCH_SHARE
    if call.pairs <= limit:
        return call
    place = next(pieces.places(call, limit))
    if not call.causal:
        return pieces.piece(call, place)
    # Cutting rows alone would turn causality into a mask, which some backends do not take.
    head = pieces.piece(call, (*place[:2], slice(0, None)))
    tokens = max(int(limit**0.5), place[2].stop)
    query, key, value = (tensor[:, :, :tokens] for tensor in head.tensors)
    mask = None if head.mask is None else head.mask[:, :, :tokens, :tokens]
    return pieces.with_tensors(head, query, key, value, mask)


def _qualify(backend: Backend, sample: Call) -> Plan | None:
    while True:
        try:
            plan = plan_for(backend, sample)
            checked_launch.attempt(plan, sample)
        except checked_launch.Caught:
            continue  # with the next rung
        except Unsupported:
            return None
        except checked_launch.OddInput:
            _tell_of_dropout(backend, "it got this call wrong, though it is right on plain inputs")
            return None
        except Exception as error:
            if not checked_launch.is_out_of_memory(error):
                raise
            _tell_of_dropout(backend, "it ran out of memory")
            return None
        return plan


def _tell_of_dropout(backend: Backend, why: str) -> None:
    log_once(f"{backend.name} dropped out of one of auto's races ({why}). It races again after a restart.")
