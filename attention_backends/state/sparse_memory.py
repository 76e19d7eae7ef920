"""What sparse attention keeps from one forward pass of a model to the next: groupings and densities.

They wait in the computer's memory and not the GPU's, since a large model's take gigabytes. Nothing here waits for
the GPU until the run is over.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch
from torch import Tensor

from ...kernels.sparse import Pattern, Spans
from ..call import Call
from ..calls import timer

MOST_BYTES = 4 << 30  # Calls past this are grouped anew at every step.
SHEET = 1 << 16  # findings that share one pinned allocation, since each new one is slow


class Exact(NamedTuple):
    """Tokens that every query sees exactly, and queries that see everything exactly."""

    keys: Spans = ()
    queries: Spans = ()


class Record(NamedTuple):
    """How one call went."""

    device: torch.device
    findings: Tensor  # [heads, 2]: error and density
    pairs: int  # of a query and a key, in each head
    is_budgeted: bool  # whether the errors decided how much was skipped


class Lesson(NamedTuple):
    """What one call found, on its way to the computer's memory."""

    step: int
    serves: range  # the steps that may use its grouping
    pattern: Pattern
    record: Record

    @property
    def size(self) -> int:
        return sum(tensor.nbytes for tensor in self.pattern)


class Summary(NamedTuple):
    density: float  # the share of exact blocks
    dense_share: float  # of the heads: those that could not keep max_error otherwise
    mean_error: float | None
    worst_error: float | None


class Memory:
    """Of one sampling run."""

    def __init__(self) -> None:
        self._lessons: dict[Hashable, Lesson] = {}
        self._records: list[Record] = []
        self._sheet = torch.empty(0, 2, device="cpu")
        self._mutex = threading.Lock()

    def recall(self, key: Hashable, step: int) -> Lesson | None:
        lesson = self._lessons.get(key)
        return lesson if lesson and step in lesson.serves else None

    def write_down(self, findings: Tensor) -> Tensor:
        """A copy in the computer's memory, which is there once the GPU has come this far."""
        count = findings.shape[0]
        with self._mutex:
            if self._sheet.shape[0] < count:
                self._sheet = findings.new_empty((max(count, SHEET), 2), device="cpu", pin_memory=findings.is_cuda)
            lines, self._sheet = self._sheet[:count], self._sheet[count:]
        return lines.copy_(findings, non_blocking=True)

    def adopt(self, lessons: dict[Hashable, Lesson]) -> None:
        """Only once their pass stands, so that one that the guard repeats leaves no trace."""
        if not lessons:
            return
        step = next(iter(lessons.values())).step
        with self._mutex:
            # A context window that has moved on never asks for its lessons again.
            lasting = {key: old for key, old in self._lessons.items() if step in old.serves and key not in lessons}
            held = sum(lesson.size for lesson in lasting.values())
            for key, lesson in lessons.items():
                self._records.append(lesson.record)
                held += lesson.size
                if held <= MOST_BYTES:
                    lasting[key] = lesson
            self._lessons = lasting

    def summary(self) -> Summary | None:
        """Over every head of every sparse call. Waits for the GPU."""
        if not self._records:
            return None
        devices, findings, pairs, budgeted = zip(*self._records, strict=True)
        for device in set(devices):
            timer.synchronize(device)
        errors, densities = torch.cat(findings).T
        errors = errors.nan_to_num(0.0, 0.0)  # The guard tells of NaN.
        heads = torch.tensor([len(each) for each in findings], device="cpu")
        weights, is_budgeted = (densities.new_tensor(each).repeat_interleave(heads) for each in (pairs, budgeted))
        shares = (densities * weights).sum() / weights.sum(), (is_budgeted * (densities == 1)).mean()
        return Summary(*(figure.item() for figure in (*shares, errors.mean(), errors.max())))


@dataclass
class CallSite:
    """Where in a run one call stands. The default is a call on its own, which keeps nothing."""

    call: Call
    exact: Exact = field(default_factory=Exact)
    memory: Memory | None = None
    key: Hashable = None
    steps: range = range(1)  # from this one on, those that a new grouping would serve
    lessons: dict[Hashable, Lesson] = field(default_factory=dict)  # of this pass

    def recall(self) -> Lesson | None:
        return self.memory.recall(self.key, self.steps.start) if self.memory else None

    def learn(self, earlier: Lesson | None, pattern: Pattern, findings: Tensor, is_budgeted: bool) -> None:
        """`earlier` is the lesson whose grouping the call used."""
        if self.memory is None:
            return
        if earlier:
            stored = earlier.pattern._replace(kept=pattern.kept.to("cpu", non_blocking=True))
        else:
            stored = pattern.to(torch.device("cpu"))
        pairs = self.call.query.shape[2] * self.call.key.shape[2]
        record = Record(findings.device, self.memory.write_down(findings.view(-1, 2)), pairs, is_budgeted)
        self.lessons[self.key] = Lesson(self.steps.start, earlier.serves if earlier else self.steps, stored, record)


class _Current(threading.local):
    place: CallSite | None = None


_current = _Current()


@contextlib.contextmanager
def standing_at(place: CallSite) -> Iterator[None]:
    outer, _current.place = _current.place, place
    try:
        yield
    finally:
        _current.place = outer


def place_of(call: Call) -> CallSite:
    """The guard's own inputs keep nothing. A few heads of a call that ran out of memory have patterns of their own."""
    place = _current.place
    if place is None or place.call.query.shape[2] != call.query.shape[2]:
        return CallSite(call)
    whole, query = place.call.query, call.query
    if query is whole:
        return place
    if query.untyped_storage().data_ptr() != whole.untyped_storage().data_ptr():
        return CallSite(call, place.exact)
    return replace(place, call=call, key=(place.key, query.storage_offset() - whole.storage_offset(), query.shape))
