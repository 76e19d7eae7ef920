"""Times the steps of a sampling run, and the attention calls within them."""

from __future__ import annotations

from collections.abc import Callable
from itertools import pairwise
from time import perf_counter
from typing import Any

import torch
from torch import Tensor

from ...attention_backends.calls.timer import synchronize
from ..patching.forward_pass.calls import ObservedCall


class StepClock:
    """`tick` is the sampler's callback. `observe` costs time itself, so it watches only the warm-up run."""

    def __init__(self, device: torch.device, on_step: Callable[[int], None]) -> None:
        self._device = device
        self._on_step = on_step
        self._ticks: list[float] = []
        self._spans: list[tuple[Any, Any]] = []
        self._first_call: float | None = None

    def tick(self, step: int, *_: object) -> None:
        synchronize(self._device)
        self._ticks.append(perf_counter())
        self._on_step(step)

    def observe(self, _: ObservedCall, proceed: Callable[[], Tensor]) -> Tensor:
        if self._first_call is None:
            self._first_call = perf_counter()
        if not self._ticks:
            return proceed()
        begun = self._mark()
        out = proceed()
        self._spans.append((begun, self._mark()))
        return out

    @property
    def saw_attention(self) -> bool:
        return self._first_call is not None

    @property
    def first_step(self) -> float:
        """From the first attention call on, which leaves out the loading of the model."""
        return self._ticks[0] - self._first_call if self._ticks and self._first_call else 0.0

    @property
    def later_steps(self) -> list[float]:
        return [after - before for before, after in pairwise(self._ticks)]

    @property
    def attention_share(self) -> float | None:
        if not self.later_steps or not self._spans:
            return None
        synchronize(self._device)
        on_gpu = self._device.type == "cuda"
        inside = sum(begun.elapsed_time(ended) / 1e3 if on_gpu else ended - begun for begun, ended in self._spans)
        return min(inside / sum(self.later_steps), 1.0)

    def _mark(self) -> Any:
        if self._device.type != "cuda":
            return perf_counter()
        event = torch.cuda.Event(enable_timing=True)
        event.record(torch.cuda.current_stream(self._device))
        return event
