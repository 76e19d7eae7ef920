"""One forward pass of the model: which backend its attention calls go to, and who watches them."""

from __future__ import annotations

import contextlib
import functools
import re
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

import comfy.ldm.modules.attention as comfy_attention

from ..attention_backends.call import Call
from ..attention_backends.dispatch import attend
from ..attention_backends.plan import Request
from .calls import AttentionFunction, ObservedCall, Observer, host_for, run_on
from .selection import Selection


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
    def as_current(self) -> Iterator[None]:
        outer, current.evaluation = current.evaluation, self
        try:
            yield
        finally:
            current.evaluation = outer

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


current = _Current()  # per thread, since ComfyUI evaluates on each of several GPUs in a thread of its own

_NAMESPACE = re.sub(r"\W", "_", f"nodes_{__name__}", flags=re.ASCII)
# A replayed CUDA graph would run no Python, and so neither the step range nor the guard.
_OUTSIDE_CUDA_GRAPHS: dict[str, Any] = {"tags": [torch.Tag.cudagraph_unsafe]} if torch.__version__ >= "2.8" else {}


# ComfyUI's compile node drops every guard on transformer_options, so one graph serves all selections and steps.
# The op therefore holds nothing of a selection, and looks up the current evaluation each time it runs.
@torch.library.custom_op(f"{_NAMESPACE}::attention", mutates_args=(), **_OUTSIDE_CUDA_GRAPHS)
def attend_in_graph(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    scale: float | None,
    full_precision: bool,
    upcast: bool,
    function_name: str,
) -> Tensor:
    """Returns contiguous B, N, H, D."""
    options: dict[str, Any] = {"_inside_attn_wrapper": True, "enable_gqa": query.shape[1] != key.shape[1]}
    if scale is not None:
        options["scale"] = scale
    if full_precision:
        options["low_precision_attention"] = False
    if upcast:
        options["attn_precision"] = torch.float32
    function = getattr(comfy_attention, function_name, comfy_attention.optimized_attention)
    evaluation = current.evaluation or Evaluation()
    return evaluation.attend(function, query, key, value, mask, options).transpose(1, 2).contiguous()


@attend_in_graph.register_fake
def _(query: Tensor, key: Tensor, value: Tensor, *_: Any) -> Tensor:
    batch, heads, queries, _head_size = query.shape
    return query.new_empty(batch, queries, heads, value.shape[3])
