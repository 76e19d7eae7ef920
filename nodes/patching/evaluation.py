"""One forward pass of the model: which backend its attention calls go to, and who watches them."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from ...attention_backends.call import Call
from ...attention_backends.dispatch import attend
from ...attention_backends.plan import Request
from .calls import AttentionFunction, ObservedCall, Observer, host_for, run_on
from .selection import Selection

Guard = Callable[[Callable[[], Any]], Any]  # runs a forward pass, and again if it went wrong


class Evaluation:
    """With no selection, calls stay on ComfyUI's attention, or on `replacement`, another node's override."""

    def __init__(
        self,
        selection: Selection | None = None,
        replacement: AttentionFunction | None = None,
        step: int = 0,
    ) -> None:
        self.requests = _requests(selection) if selection else None
        self.replacement = replacement
        self.step = step
        self.observers: Sequence[Observer] = ()
        self.run: object = None
        self.calls = 0
        self.uncovered_calls = 0

    @contextlib.contextmanager
    def as_current(self, guard: Guard) -> Iterator[None]:
        outer = current.evaluation, current.guard
        current.evaluation, current.guard = self, guard
        try:
            yield
        finally:
            current.evaluation, current.guard = outer

    def attend(
        self,
        function: AttentionFunction,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        mask: Tensor | None,
        options: dict[str, Any],
    ) -> Tensor:
        """B, H, N, D in and out. `options` are the keywords of ComfyUI's call."""
        scale = options.get("scale")
        call = Call(query, key, value, mask, False, scale, host_for(function), options)
        self.calls += 1
        if not self.observers:
            return self._dispatch(function, call, options)
        observed = ObservedCall(query, key, value, mask, scale, self.step, self.calls - 1, self.run)
        proceed = functools.partial(self._dispatch, function, call, options)
        for observer in self.observers:
            proceed = functools.partial(observer, observed, proceed)
        return proceed()

    def uncovered(self, function: AttentionFunction) -> AttentionFunction:
        """What would take this call without the selector."""
        self.uncovered_calls += 1
        return functools.partial(self.replacement, function) if self.replacement else function

    def _dispatch(self, function: AttentionFunction, call: Call, options: dict[str, Any]) -> Tensor:
        if self.requests is None:
            return run_on(self.uncovered(function), call)
        return attend(self.requests[call.query.shape[2] != call.key.shape[2]][needs_full_precision(options)], call)


def needs_full_precision(options: dict[str, Any]) -> bool:
    # An upcast asks for scores in float32, which is how every full-precision backend computes them.
    return options.get("low_precision_attention") is False or options.get("attn_precision") == torch.float32


def _requests(selection: Selection) -> list[list[Request]]:
    """Indexed by "is cross attention", then by "needs full precision"."""
    return [
        [Request(backend, selection.strict, selection.tile, full_precision) for full_precision in (False, True)]
        for backend in selection.backends
    ]


class _Current(threading.local):
    evaluation: Evaluation | None = None
    guard: Guard | None = None


current = _Current()  # per thread, since ComfyUI evaluates on each of several GPUs in a thread of its own
