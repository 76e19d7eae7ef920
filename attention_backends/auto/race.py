"""Times the backends against each other on a slice of a real call."""

from __future__ import annotations

from collections.abc import Sequence
from time import perf_counter

from torch import Tensor

from .. import pieces, stores
from ..backend import Backend, Unsupported
from ..call import Call
from ..guard import trial
from ..plan import Plan, pairs_per_launch, plan_for
from . import measurements
from .measurements import Bucket

BUDGET_SECONDS = 2.0  # which leaves a second of the promised three for the first launches and their checks
ROUNDS = 11
SAMPLE_SECONDS = 0.005  # Shorter calls are queued several at a time, as a model queues them.
MOST_REPEATS = 64
LAUNCH_SHARE = 6  # The slice is this part of the longest launch: some 15 ms at a GPU's full rate.
SAFETY = 1.5  # A sample is started only if it would end in time though it took this much longer than the last.


def ranking(backends: Sequence[Backend], call: Call, overflow: Tensor | None) -> list[str]:
    """The names of those that take the call and get it right, fastest first. A bucket is raced only once."""
    entrants = [backend for backend in backends if _takes(backend, call)]
    if len(entrants) < 2:
        return [backend.name for backend in entrants]
    store, bucket = measurements.raced(call.query.device), Bucket.of(call)
    if timing := store.entries().get(_key(bucket, entrants)):
        return timing.fastest_first
    sample = slice_of(call)
    plans = [plan for backend in entrants if (plan := _qualify(backend, sample, overflow))]
    key = _key(bucket, [backend for backend in entrants if _takes(backend, call)])  # without those just caught
    if timing := store.entries().get(key):
        return timing.fastest_first
    seconds = _race(plans, sample, overflow)
    return store.put_first(key, measurements.entry(bucket, seconds)).fastest_first if seconds else []


def _key(bucket: Bucket, entrants: Sequence[Backend]) -> str:
    """A backend that is installed, updated or brought back makes a new field, and so a new race."""
    return f"{bucket} {stores.digest([(backend.name, backend.build()) for backend in entrants])}"


def _takes(backend: Backend, call: Call) -> bool:
    try:
        plan_for(backend, call)
    except Unsupported:
        return False
    return True


def _race(plans: list[Plan], sample: Call, overflow: Tensor | None) -> dict[str, float]:
    deadline = perf_counter() + BUDGET_SECONDS
    times: dict[Plan, list[float]] = {plan: [] for plan in plans}
    slowest = 0.0
    for _ in range(ROUNDS):
        for plan in list(plans):
            expected = times[plan][-1] if times[plan] else slowest
            repeats = min(max(int(SAMPLE_SECONDS / expected), 1), MOST_REPEATS) if times[plan] else 1
            if perf_counter() + SAFETY * repeats * expected > deadline:
                continue
            try:
                times[plan].append(_time(plan, sample, overflow, repeats))
            except Exception:  # It loses. If the call itself fails too, the guard hears of it then.
                plans.remove(plan)
                continue
            slowest = max(slowest, times[plan][-1])
    # Whatever else the machine does can only add time.
    return {plan.backend.name: min(times[plan]) for plan in plans if times[plan]}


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
    query, key, value = (tensor[:, :, :tokens] for tensor in head[:3])
    mask = None if head.mask is None else head.mask[:, :, :tokens, :tokens]
    return head._replace(query=query, key=key, value=value, mask=mask)


def _qualify(backend: Backend, sample: Call, overflow: Tensor | None) -> Plan | None:
    while True:
        try:
            plan = plan_for(backend, sample)
            trial.attempt(plan, sample, overflow)
        except trial.Caught:
            continue  # with the next rung
        except Exception as error:
            if isinstance(error, Unsupported) or backend.trusted or trial.is_out_of_memory(error):
                return None
            raise
        return plan


def _time(plan: Plan, call: Call, overflow: Tensor | None, repeats: int) -> float:
    start = perf_counter()
    for _ in range(repeats):
        plan.launch(call, overflow)
    trial.synchronize(call.query.device)
    return max(perf_counter() - start, 1e-9) / repeats
