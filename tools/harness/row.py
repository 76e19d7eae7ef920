"""How one backend fared on one workload."""

from __future__ import annotations

import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from ...system.privacy import shareable

BASELINE = "sdpa"
OK, WRONG, UNSUPPORTED, FAILED, OUT_OF_MEMORY = "ok", "wrong", "unsupported", "failed", "out of memory"
MAX_DETAIL_LENGTH = 300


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
