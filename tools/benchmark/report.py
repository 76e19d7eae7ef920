"""A benchmark's result: rows, their ranking and the winner."""

from __future__ import annotations

import dataclasses
import json
import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import datetime, timezone
from typing import Any

from ...attention_backends.auto.ranking import kernel_behind_sdpa
from ...attention_backends.names import AUTO_NAMES, BACKEND_NAMES
from ...system.privacy import shareable_data
from ..harness.row import BASELINE, FAILED, OK, UNSUPPORTED, WRONG, Row

FORMAT = "attention-pack-report"
FORMAT_VERSION = 1
PRECISIONS = ("full", "int8", "fp8")  # most exact first
TIE = 1.02  # Within this of the fastest, the more exact backend wins.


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
