"""A benchmark's result: rows, their ranking and the winner."""

from __future__ import annotations

import dataclasses
import json
import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from datetime import datetime, timezone
from typing import Any

from ...attention_backends.auto.ranking import kernel_behind_sdpa
from ...attention_backends.names import AUTO_NAMES, BACKEND_NAMES
from ...system.privacy import shareable, shareable_data

FORMAT = "attention-pack-report"
FORMAT_VERSION = 1
BASELINE = "sdpa"
PRECISIONS = ("full", "int8", "fp8")  # most exact first
OK, WRONG, UNSUPPORTED, FAILED, OUT_OF_MEMORY = "ok", "wrong", "unsupported", "failed", "out of memory"
MAX_DETAIL_LENGTH = 300
TIE = 1.02  # Within this of the fastest, the more exact backend wins.


@dataclass
class Row:
    backend: str
    precision: str
    status: str = OK
    detail: str = ""
    rank: int | None = None
    seconds: float | None = None  # per call, or per step of a model
    spread: float | None = None  # (slowest - fastest) / median of the timed rounds
    speedup: float | None = None
    error: float | None = None
    tflops: float | None = None
    peak_bytes: int | None = None
    warmup_seconds: float | None = None  # what the first call or step took beyond a later one
    attention_share: float | None = None
    fallbacks: int | None = None
    ran: list[str] = field(default_factory=list)
    tile: str = ""  # of a bundled kernel, on one shape

    def set_times(
        self, samples: Sequence[float], first: float, average: Callable[[Sequence[float]], float] = statistics.median
    ) -> None:
        self.seconds = average(samples)
        self.spread = (max(samples) - min(samples)) / self.seconds if len(samples) > 1 else None
        self.warmup_seconds = max(0.0, first - self.seconds)

    def set_error(self, error: float) -> None:
        self.error = error if math.isfinite(error) else None  # JSON has no NaN.

    def reject(self, status: str, detail: str) -> None:
        """A rejected row keeps no time, so that nothing can rank or chart it."""
        self.status, self.detail = status, " ".join(shareable(detail).split())[:MAX_DETAIL_LENGTH]
        self.seconds = self.spread = self.tflops = self.attention_share = None


@dataclass
class Case:
    name: str
    description: str
    rows: list[Row]
    shape: dict[str, Any] | None = None
    winner: str | None = None

    def row(self, backend: str) -> Row | None:
        return next((row for row in self.rows if row.backend == backend), None)


@dataclass
class Report:
    kind: str  # "shapes" or "model"
    machine: dict[str, str]
    cases: list[Case]
    unavailable: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    lowest_precision: str = "int8"  # less exact backends are ranked, but cannot win
    winner: str | None = None
    created: str = field(default_factory=lambda: datetime.now(timezone.utc).isoformat(timespec="seconds"))

    def __post_init__(self) -> None:
        for case in self.cases:
            _rank(case)
            case.winner = self._fastest([case])
        self.winner = self._fastest([case for case in self.cases if case.winner])

    @property
    def found_fault(self) -> bool:
        rows = (row for case in self.cases for row in case.rows)
        return any(row.status in (WRONG, FAILED) for row in rows) or any(
            all(row.status != OK for row in case.rows) for case in self.cases
        )

    def as_dict(self) -> dict[str, Any]:
        return shareable_data({"format": FORMAT, "version": FORMAT_VERSION, **dataclasses.asdict(self)})

    def as_json(self) -> str:
        return json.dumps(self.as_dict(), indent=2, allow_nan=False) + "\n"

    def _fastest(self, cases: Sequence[Case]) -> str | None:
        """The best geometric mean among the selector's backends that were right in every case."""
        allowed = PRECISIONS[: PRECISIONS.index(self.lowest_precision) + 1]
        timed: dict[str, list[Row]] = {}
        for case in cases:
            for row in case.rows:
                if row.seconds and row.precision in allowed and row.backend in BACKEND_NAMES:
                    timed.setdefault(row.backend, []).append(row)
        means = {
            name: statistics.geometric_mean(row.seconds or math.inf for row in rows)
            for name, rows in timed.items()
            if len(rows) == len(cases)
        }
        for name in AUTO_NAMES:  # One that always made the same choice is that backend, timed a second time.
            choices = {choice for row in timed.get(name, ()) for choice in row.ran}
            if len(choices) == 1 and choices <= set(means):
                means.pop(name, None)
        if kernel_behind_sdpa(means, all_were_timed=False):
            del means["sdpa"]
        close = [name for name in means if means[name] <= TIE * min(means.values())]
        return min(close, key=lambda name: (allowed.index(timed[name][0].precision), means[name]), default=None)


def _rank(case: Case) -> None:
    baseline = case.row(BASELINE)
    case.rows.sort(key=lambda row: (row.seconds or math.inf, row.status == UNSUPPORTED))
    for rank, row in enumerate(case.rows, 1):
        if row.seconds:
            row.rank = rank
            row.speedup = baseline.seconds / row.seconds if baseline and baseline.seconds else None
