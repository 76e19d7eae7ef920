"""What sparse attention keeps from one forward pass of a model to the next: groupings and densities.

They wait in the computer's memory and not the GPU's, since a large model's take gigabytes. Nothing here waits for
the GPU until the run is over.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from ..kernels.sparse import BLOCK, Pattern, Spans
from . import timer
from .call import Call

MOST_BYTES = 4 << 30  # Calls past this are grouped anew at every step.


class Exact(NamedTuple):
    """Tokens that every query sees exactly, and queries that see everything exactly."""

    keys: Spans = ()
    queries: Spans = ()


class Lesson(NamedTuple):
    """What one call found, on its way to the computer's memory."""

    step: int
    device: torch.device
    pattern: Pattern
    errors: Tensor | None
    key_blocks: int

    @property
    def size(self) -> int:
        return sum(tensor.nbytes for tensor in self.pattern)


class Summary(NamedTuple):
    density: float  # the mean share of exact blocks
    dense_share: float  # of the heads
    mean_error: float | None
    worst_error: float | None


class Memory:
    """Of one sampling run. A lesson serves for `period` steps."""

    def __init__(self, period: int) -> None:
        self.period = period
        self._lessons: dict[Hashable, Lesson] = {}
        self._findings: list[tuple[torch.device, Tensor, int, Tensor | None]] = []
        self._mutex = threading.Lock()

    def recall(self, key: Hashable, step: int) -> Pattern | None:
        lesson = self._lessons.get(key)
        return lesson.pattern if lesson and 0 <= step - lesson.step < self.period else None

    def adopt(self, lessons: dict[Hashable, Lesson]) -> None:
        """Only once their pass stands, so that one that the guard repeats leaves no trace."""
        with self._mutex:
            held = sum(lesson.size for key, lesson in self._lessons.items() if key not in lessons)
            for key, lesson in lessons.items():
                self._findings.append((lesson.device, lesson.pattern.kept, lesson.key_blocks, lesson.errors))
                held += lesson.size
                if held <= MOST_BYTES:
                    self._lessons[key] = lesson

    def summary(self) -> Summary | None:
        """Over every head that was grouped. Waits for the GPU."""
        if not self._findings:
            return None
        for device in {device for device, *_ in self._findings}:
            timer.synchronize(device)
        densities = torch.cat([kept.flatten() / blocks for _, kept, blocks, _ in self._findings])
        shares = densities.mean().item(), (densities == 1).float().mean().item()
        if not (measured := [errors.flatten() for *_, errors in self._findings if errors is not None]):
            return Summary(*shares, None, None)
        errors = torch.cat(measured).nan_to_num(0.0, 0.0)  # The guard tells of NaN.
        return Summary(*shares, errors.mean().item(), errors.max().item())


@dataclass
class Place:
    """Where in a run one call stands. The default is a call on its own, which keeps nothing."""

    call: Call
    exact: Exact = field(default_factory=Exact)
    memory: Memory | None = None
    key: Hashable = None
    step: int = 0
    lessons: dict[Hashable, Lesson] = field(default_factory=dict)  # of this pass

    @property
    def keeps(self) -> bool:
        return self.memory is not None

    def recall(self, device: torch.device) -> Pattern | None:
        kept = self.memory and self.memory.recall(self.key, self.step)
        return Pattern(*(tensor.to(device, non_blocking=True) for tensor in kept)) if kept else None

    def learn(self, pattern: Pattern, errors: Tensor | None) -> None:
        if self.keeps:
            stored = Pattern(*(tensor.to("cpu", non_blocking=True) for tensor in pattern))
            errors = None if errors is None else errors.to("cpu", non_blocking=True)
            key_blocks = -(-self.call.key.shape[2] // BLOCK)
            self.lessons[self.key] = Lesson(self.step, self.call.query.device, stored, errors, key_blocks)


class _Current(threading.local):
    place: Place | None = None


_current = _Current()


@contextlib.contextmanager
def standing_at(place: Place) -> Iterator[None]:
    outer, _current.place = _current.place, place
    try:
        yield
    finally:
        _current.place = outer


def place_of(call: Call) -> Place:
    """The guard's own inputs, and a few heads of a call that ran out of memory, must not use the call's patterns."""
    place = _current.place
    if place is None or place.call.query.shape[2] != call.query.shape[2]:
        return Place(call)
    return place if place.call.query is call.query else Place(call, place.exact)
