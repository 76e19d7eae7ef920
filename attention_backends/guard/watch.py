"""The guard's eye on one evaluation of a model. It never waits for the GPU until the evaluation is over."""

from __future__ import annotations

import threading
from collections.abc import Callable

import torch
from torch import Tensor

from ..call import Call
from ..plan import Plan
from . import check, trial
from .incidents import Incident

SLOTS = 256
ALL_DIMENSIONS = (0, 1, 2, 3)


class Flag:
    """On one device. Our kernels raise `overflow` themselves; other outputs each leave their sum in a slot."""

    def __init__(self, device: torch.device) -> None:
        self.overflow = torch.zeros(1, dtype=torch.int32, device=device)
        self.slots = torch.zeros(SLOTS, dtype=torch.float32, device=device)
        self.used = 0
        self.reading: tuple[Tensor, torch.cuda.Event] | None = None

    def add_sum_of(self, out: Tensor) -> None:
        if self.used == SLOTS:
            self._fold()
        out = out.detach() if out.requires_grad else out
        torch.sum(out, ALL_DIMENSIONS, dtype=torch.float32, out=self.slots[self.used])
        self.used += 1

    def raise_if(self, condition: Tensor) -> None:
        self.overflow.bitwise_or_(condition)

    def start_reading(self) -> None:
        """Queue the read now, so that `is_up` need not wait for the work that is queued after it."""
        if self.overflow.is_cuda:
            self._fold()
            copy, arrived = self.overflow.to("cpu", non_blocking=True), torch.cuda.Event()
            arrived.record(torch.cuda.current_stream(self.overflow.device))
            self.reading = copy, arrived

    def is_up(self) -> bool:
        if self.reading:
            copy, arrived = self.reading
            arrived.synchronize()
            return bool(copy.item())
        self._fold()
        return bool(self.overflow.item())

    def _fold(self) -> None:
        if self.used:
            self.raise_if(self.slots.mul(0).sum().isnan())
            self.used = 0


class Watch:
    """A careful watch has every call checked as it is made. Otherwise only call number `spot` is, on the device."""

    def __init__(
        self,
        device: torch.device,
        careful: bool,
        turn: int,
        spot: int,
        expected_calls: int,
        tell: Callable[[str, str | None], None],
        caught: Callable[[Call, Incident], None],
    ) -> None:
        self.careful = careful
        self.turn = turn
        self.spot = spot
        self.expected_calls = expected_calls
        self.tell = tell
        self.caught = caught
        self.flags = {device: Flag(device)}
        self.counts: dict[Plan, int] = {}
        self.calls = self.checkable_calls = 0
        self.suspect = False
        self.caught_one = False

    def flag(self, device: torch.device) -> Flag:
        return self.flags.get(device) or self.flags.setdefault(device, Flag(device))

    def count(self, plan: Plan) -> None:
        self.counts[plan] = self.counts.get(plan, 0) + 1
        self.calls += 1

    def observe(self, plan: Plan, call: Call, out: Tensor, flag: Flag) -> None:
        """For a call that was not checked."""
        self.count(plan)
        backend = plan.backend
        if not backend.kernel:
            flag.add_sum_of(out)
        if not backend.trusted:
            if self.checkable_calls == self.spot and trial.is_checkable(plan, call):
                error = check.Reference(call, self.turn, heads=1).error_on_device(out)
                # NaN counts too: a kernel that has gone wrong may have left its own flag down.
                flag.raise_if((error <= check.CEILING[backend.precision]).logical_not_())
            self.checkable_calls += 1
        if self.calls == self.expected_calls:  # The model's last layers then keep the GPU busy across the read.
            flag.start_reading()

    def saw_trouble(self) -> bool:
        if self.calls != self.expected_calls:
            for flag in self.flags.values():
                flag.reading = None
        return self.suspect or (self.calls > 0 and any(flag.is_up() for flag in self.flags.values()))


class _Current(threading.local):
    watch: Watch | None = None


current = _Current()  # per thread, since ComfyUI evaluates on each of several GPUs in a thread of its own
