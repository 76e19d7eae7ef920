"""Times a run's attention without waiting for the GPU, and so few of its calls that the run is no slower."""

from __future__ import annotations

import statistics
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any

import torch
from torch import Tensor

from ....attention_backends.call import Call
from ....attention_backends.calls import timer
from ....attention_backends.names import HOST
from ....attention_backends.plan import Plan
from ....system import activity
from ..forward_pass.calls import AttentionFunction
from ..forward_pass.evaluation import OTHER_NODE, Evaluation
from .baseline import Sketch, sketch_of

LARGE_QUERY = 1 << 24  # elements. Such a call takes a hundred times as long as timing it does.
STRIDE = 61  # Of smaller calls, one in so many is timed. A prime, so that it meets every layer.


@dataclass(eq=False, slots=True)
class CallGroup:
    """The calls of one shape that went one way."""

    device: torch.device
    stride: int
    taker: str | None = None  # None for the pack's backends
    sketch: Sketch | None = None
    plan: Plan | None = None  # of the last call that was timed
    calls: int = 0
    next_timed: int = 2  # The guard checks the first.
    spans: list[tuple[Any, Any]] = field(default_factory=list)

    def timed(self, run: Callable[..., Tensor], /, *args: Any, **options: Any) -> Tensor:
        self.next_timed = self.calls + 1
        if self.device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            return run(*args, **options)
        spent, begun = activity.spent.seconds, timer_mark(self.device)
        out = run(*args, **options)
        if activity.spent.seconds == spent:  # Nothing compiled or raced.
            self.spans.append((begun, timer_mark(self.device)))
            self.next_timed = self.calls + self.stride
        return out

    def seconds(self) -> float:
        """Of all its calls, once the device is done with them."""
        times = [seconds_between(*span) for span in self.spans] or [0.0]
        return self.calls * (statistics.fmean(times) if self.stride == 1 else statistics.median(times))


class Clock:
    """Starts at the first call, which leaves out the loading of the model."""

    def __init__(self) -> None:
        self.groups: dict[Hashable, CallGroup] = {}
        self._begun = self._spent = 0.0

    def add(self, key: Hashable, query: Tensor, taker: str | None, sketch: Sketch | None = None) -> CallGroup:
        if not self.groups:
            self._begun, self._spent = perf_counter(), activity.spent.seconds
        stride = 1 if query.numel() >= LARGE_QUERY else STRIDE
        return self.groups.setdefault(key, CallGroup(query.device, stride, taker, sketch))

    def stop(self) -> tuple[float, float]:
        """The seconds of work, and beside them those of compiling and racing."""
        for device in {group.device for group in self.groups.values()}:
            timer.synchronize(device)
        preparing = activity.spent.seconds - self._spent
        return max(perf_counter() - self._begun - preparing, timer.SHORTEST), preparing


class TimedEvaluation(Evaluation):
    clock: Clock | None = None

    def attend(self, call: Call, function: AttentionFunction | None, spare_query: bool = False) -> Tensor:
        if (clock := self.clock) is not None and not self.busy:
            key = self._key_of(call)
            if not (group := clock.groups.get(key)):
                taker = None if self.requests else OTHER_NODE if self.replacement else HOST
                group = clock.add(key, call.query, taker, None if taker else sketch_of(call, function))
            group.calls += 1
            if group.calls >= group.next_timed:
                out = group.timed(Evaluation.attend, self, call, function, spare_query)
                group.plan = self.plan_of(call, function)
                return out
        return Evaluation.attend(self, call, function, spare_query)

    def counter_of(self, call: Call) -> CallGroup | None:
        return self.clock.groups.get(self._key_of(call)) if self.clock else None

    def pass_on(self, taker: str, function: Callable[..., Tensor], /, *args: Any, **options: Any) -> Tensor:
        if self.clock is not None and not self.busy and (group := _group_of(self.clock, taker, args)):
            group.calls += 1
            if group.calls >= group.next_timed:
                return group.timed(Evaluation.pass_on, self, taker, function, *args, **options)
        return Evaluation.pass_on(self, taker, function, *args, **options)

    def _key_of(self, call: Call) -> Hashable:
        return call.query.shape, call.key.shape, call.query.get_device(), call.mask is None, id(self.selection)


def _group_of(clock: Clock, taker: str, args: tuple[Any, ...]) -> CallGroup | None:
    """Q and K are among the first arguments: as they are, in ComfyUI's containers, or in a Call."""
    given = next((each for each in args[:2] if type(each) is Call), args)[:3]
    operands = (each.peek() if hasattr(each, "peek") else each for each in given)
    tensors = [each for each in operands if isinstance(each, Tensor) and not each.is_nested]
    if not tensors:
        return None
    key = taker, tensors[0].device, *(tensor.shape for tensor in tensors)
    return clock.groups.get(key) or clock.add(key, tensors[0], taker)


def timer_mark(device: torch.device) -> Any:
    if device.type != "cuda":
        return perf_counter()
    return torch.cuda.current_stream(device).record_event(torch.cuda.Event(enable_timing=True))


def seconds_between(begun: Any, ended: Any) -> float:
    return ended - begun if isinstance(begun, float) else begun.elapsed_time(ended) / 1e3
