"""The guard's eye on one forward pass. It never waits for the GPU until the pass is over."""

from __future__ import annotations

import sys
import threading
from collections import defaultdict
from collections.abc import Callable, Hashable
from typing import NamedTuple

import torch
from torch import Tensor

from ..call import Call
from ..plan import Plan
from . import device_state
from .flag import Flag, Reading
from .reference import Reference

SPOT_STRIDE = 1009  # a prime, so that neighbouring passes look at layers far apart


class Spot(NamedTuple):
    """Which call of a pass is compared with the reference, in all its heads.

    A model of N calls has had each one checked after N passes, in one run or in many.
    """

    model: Hashable  # told from others by its first call
    period: int  # the length of its last pass
    position: int
    turn: int  # the reference's


def next_spot(first_call: Call) -> Spot:
    query = first_call.query
    state, model = device_state.of(query.device), (query.shape[1], query.shape[3], query.dtype)
    with state.mutex:
        if not (period := state.pass_lengths.get(model)):
            return Spot(model, sys.maxsize, 0, 0)
        number = state.pass_counts[model, period]
        state.pass_counts[model, period] += 1
    # Each round starts one call later, or two passes that alternate would each keep to half of the calls.
    rounds = number // period
    position = (number * (SPOT_STRIDE if period % SPOT_STRIDE else 1) + rounds) % period
    return Spot(model, period, position, rounds + position)


class _Flags(dict[torch.device, Flag]):
    def __missing__(self, device: torch.device) -> Flag:
        return self.setdefault(device, Flag(device))


class Watch:
    """A careful watch has every call checked as it is made. Otherwise only the spot is, on the device."""

    def __init__(
        self,
        device: torch.device,
        careful: bool,
        spot: Spot | None,
        expected_calls: int,
        tell: Callable[[str, str | None], None],
        caught: Callable[[Call, str, str], None],
    ) -> None:
        self.careful = careful
        self.spot = spot
        self.expected_calls = expected_calls
        self.tell = tell
        self.caught = caught
        self.flags = _Flags({device: Flag(device)})  # made now, outside whatever the model records
        self.counts: dict[Plan, int] = defaultdict(int)
        self.calls = self.compared_calls = 0
        self.suspect = False
        self.caught_one = False
        self.first_bad_call: int | None = None  # which was given NaN or inf, counted from 1
        self._device = device
        self._next_stop = 0  # The first call says which model this is, and so where the spot is.

    def turn_for(self, call: Call) -> int:
        return (self.spot or self._begin(call)).turn

    def count(self, plan: Plan, call: Call) -> None:
        """For a call that was checked, or cannot be."""
        if plan.compared:
            if self.compared_calls == self._next_stop:
                self._is_spot(call)
            self.compared_calls += 1
        self.counts[plan] += 1
        self.calls += 1

    def observe(self, plan: Plan, call: Call, out: Tensor) -> None:
        """For any other call."""
        if not plan.backend.kernel:
            self.flags[out.device].add_sum_of(out)
        if plan.compared:
            if self.compared_calls == self._next_stop and self._is_spot(call):
                error = Reference(call, self.turn_for(call), with_ends=False).errors(out).amax()
                # NaN counts too: a kernel that has gone wrong may have left its own flag down.
                self.flags[out.device].raise_if((error <= plan.backend.tolerance(call).ceiling).logical_not_())
            self.compared_calls += 1
        self.counts[plan] += 1
        self.calls += 1
        # The model's last layers then keep the GPU busy across the read.
        if self.calls == self.expected_calls:
            for flag in self.flags.values():
                flag.start_reading()

    def readings(self) -> list[Reading]:
        """Once the pass is over: of each flag, from after its last call."""
        if self.calls != self.expected_calls:
            self.expected_calls = self.calls
            return [flag.start_reading() for flag in self.flags.values()]
        return [flag.reading or flag.start_reading() for flag in self.flags.values()]

    def saw_trouble(self) -> bool:
        return self.suspect or (self.calls > 0 and any(reading.is_up() for reading in self.readings()))

    def note_length(self) -> None:
        if self.spot and self.compared_calls:
            device_state.of(self._device).pass_lengths[self.spot.model] = self.compared_calls

    def _is_spot(self, call: Call) -> bool:
        """Also moves the next stop on. In a pass that is longer than the last, the spot comes round again."""
        spot = self.spot or self._begin(call)
        is_spot = self.compared_calls >= spot.position
        self._next_stop += spot.period if is_spot else spot.position
        return is_spot

    def _begin(self, first_call: Call) -> Spot:
        self._device = first_call.query.device
        self.spot = next_spot(first_call)
        return self.spot


class _Current(threading.local):
    watch: Watch | None = None


current = _Current()  # per thread, since ComfyUI evaluates on each of several GPUs in a thread of its own
