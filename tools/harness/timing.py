"""Times contenders against each other, interleaved, so that heat and clock changes hit all alike."""

from __future__ import annotations

import math
import random
from collections.abc import Callable, Mapping

from .row import OK, Row
from .session import Contender, Rejected, Session
from .workload import Workload

MOST_ROUNDS, FEWEST_ROUNDS = 31, 3
ROUND_SECONDS = 0.008  # at least, for one contender
SLOW_CALL_SECONDS = 1.0  # One call this long is a steady enough measure.
MOST_CALLS_PER_ROUND = 1000
SLOWEST_FLOPS = 5e11  # per second; a call that is slower still counts as hung


def time_limit(workload: Workload, allowance: float) -> float:
    return allowance + 2 * workload.flops / SLOWEST_FLOPS


def race(
    session: Session,
    workload: Workload,
    rows: Mapping[Contender, Row],
    seconds: float,
    allowance: float,
    advance: Callable[[float, str], None] = lambda share, doing: None,
) -> None:
    """Fill in each contender's row, timing it for about `seconds`. `allowance` is the time limit for compiling."""
    limit = time_limit(workload, allowance + seconds)
    findings = {}
    for done, (contender, row) in enumerate(rows.items()):
        advance(done / len(rows) / 2, f"checking {row.backend}")
        try:
            findings[contender] = found = session.examine(workload, contender, limit)
            row.set_error(found["error"])
            row.peak_bytes, row.ran = found["peak_bytes"], found["ran"]
            row.tile, row.detail = found["tile"], found["detail"]
        except Rejected as rejection:
            _reject(row, rejection)

    plans = {each: _plan(found["seconds"], seconds, session.machine.has_gpu) for each, found in findings.items()}
    samples: dict[Contender, list[float]] = {each: [] for each in plans}
    shuffler = random.Random(0)  # A GPU at its power limit passes one row's heat on to the next.
    most = max((rounds for rounds, _ in plans.values()), default=0)
    for number in range(most):
        for contender in shuffler.sample(list(plans), len(plans)):
            rounds, calls = plans[contender]
            is_due = (number + 1) * rounds // most > number * rounds // most  # Fewer rounds are spread out evenly.
            if is_due and rows[contender].status == OK:
                try:
                    samples[contender].append(session.time(workload, contender, calls, limit))
                except Rejected as rejection:
                    _reject(rows[contender], rejection)
        advance((1 + (number + 1) / most) / 2, "timing")

    for contender, times in samples.items():
        if (row := rows[contender]).status == OK:
            row.set_times(times, findings[contender]["first_seconds"])
            row.tflops = workload.flops / (row.seconds or math.inf) / 1e12


def _plan(per_call: float, seconds: float, has_gpu: bool) -> tuple[int, int]:
    """How many rounds, and how many calls in each."""
    fewest = FEWEST_ROUNDS if has_gpu and per_call < SLOW_CALL_SECONDS else 1
    rounds = max(fewest, min(int(seconds / max(per_call, ROUND_SECONDS)), MOST_ROUNDS))
    return rounds, max(1, min(int(seconds / rounds / per_call), MOST_CALLS_PER_ROUND))


def _reject(row: Row, rejection: Rejected) -> None:
    row.reject(rejection.status, rejection.detail)
    row.set_error(math.nan if rejection.error is None else rejection.error)
