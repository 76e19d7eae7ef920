"""One forward pass of a model: which backend its attention calls go to, and who watches them."""

from __future__ import annotations

import contextlib
import functools
import gc
import threading
import traceback
import weakref
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from ....attention_backends.adapters.bases import torch_sdpa
from ....attention_backends.adapters.sparse_triton import dense_name
from ....attention_backends.call import Call
from ....attention_backends.dispatch import attend, planned
from ....attention_backends.names import AUTO_QUANTIZED, HOST, SPARSE_NAME
from ....attention_backends.plan import Plan, Request
from ....attention_backends.state import sparse_memory
from ....system.errors import UserError
from . import allocation_graph, head_groups
from .calls import HOOK, AttentionFunction, ObservedCall, Observer, host_for, run_on
from .selection import Selection
from .sparse.sparsity import SparsePass

Guard = Callable[[Callable[[], Any]], Any]  # runs a forward pass, and again if it went wrong

OTHER_NODE = "another node"  # stands in the counts for attention that another node or pack brought
MODEL, CONTROLNET, CONDITIONING, VAE, TEXT_ENCODER = "model", "ControlNet", "conditioning", "VAE", "text encoder"
HOLDING_ALL_SCORES = ("attention_basic", "attention_split")
PLUMBING = (__name__.rsplit(".", 2)[0], "comfy.ldm.modules.attention", "comfy.ops", "torch.")


class CallCounter(Protocol):
    calls: int
    next_timed: int  # the number of the next call that has to go through `Evaluation.attend`


class Evaluation:
    """With no selection, calls stay on ComfyUI's attention, or on `replacement`, another node's override."""

    def __init__(
        self,
        selection: Selection | None = None,
        replacement: AttentionFunction | None = None,
        step: int = 0,
    ) -> None:
        self.selection = selection
        self.requests = _requests(selection) if selection else None
        self.replacement = replacement
        self.step = step
        self.transformer_options: Mapping[str, Any] = {}  # of the pass; a call's `extras` may hold its block's
        self.observers: Sequence[Observer] = ()
        self.run: object = None
        self.has_cross_attention = True
        self.part = MODEL
        self.yields_to_packs = False
        self.busy = False  # with a call, whose inner workings are then left alone
        self.calls = 0
        self.counts: dict[str, int] = {}  # to add to the guard's, which lack the calls that no backend took
        self.handed_over: Counter[str] = Counter()  # likewise to add to the guard's
        self.notes: list[str] = []
        self.sparse: SparsePass | None = None
        self.lessons: dict[Hashable, sparse_memory.Lesson] = {}
        self.shortcuts: dict[Hashable, Any] = {}  # by layout

    @property
    def takes_calls(self) -> bool:
        return self.requests is not None or bool(self.observers)

    @property
    def is_sampling(self) -> bool:
        return self.part not in (VAE, TEXT_ENCODER)

    @property
    def takes_shortcuts(self) -> bool:
        """Whether calls that are laid out alike all go the same way, with nothing to do on it."""
        return self.requests is not None and not (self.observers or self.sparse) and self.is_sampling

    def counter_of(self, call: Call) -> CallCounter | None:
        """Where a shortcut has to count calls like this one."""
        return None

    @contextlib.contextmanager
    def as_current(self, guard: Guard | None = None) -> Iterator[None]:
        outer = current.evaluation, current.guard
        current.evaluation, current.guard = self, guard
        try:
            yield
        finally:
            current.evaluation, current.guard = outer
            if current.evaluation is None:
                allocation_graph.forget()

    def attend(self, call: Call, function: AttentionFunction | None, spare_query: bool = False) -> Tensor:
        """B, H, N, D. `function` is ComfyUI's, or None for PyTorch's. `spare_query` lets the result overwrite Q."""
        self.calls += 1
        was_busy, self.busy = self.busy, True
        try:
            if not self.observers:
                return self._dispatch(call, function, spare_query)
            observed = ObservedCall(call, self.step, self.calls - 1, self.run)
            proceed = functools.partial(self._dispatch, call, function, False)
            for observer in self.observers:
                proceed = functools.partial(observer, observed, proceed)
            return proceed()
        finally:
            self.busy = was_busy

    def pass_on(self, taker: str, function: Callable[..., Tensor], /, *args: Any, **options: Any) -> Tensor:
        """Run a call elsewhere, and count it."""
        self.count(taker)
        was_busy, self.busy = self.busy, True
        try:
            return function(*args, **options)
        finally:
            self.busy = was_busy

    def count(self, taker: str, calls: int = 1) -> None:
        self.counts[taker] = self.counts.get(taker, 0) + calls

    def without_us(self, function: AttentionFunction, options: Mapping[str, Any]) -> tuple[str, AttentionFunction]:
        """Who would take this call if the pack were not there, and with what."""
        if self.replacement and HOOK in (options.get("transformer_options") or ()):
            return OTHER_NODE, functools.partial(self.replacement, function)
        return HOST, function

    def cannot_take(self, reason: str) -> None:
        """Name the code whose call is about to run elsewhere. Stops a strict run."""
        if self.selection is None:
            return
        modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(None))
        caller = next((name for name in modules if not name.startswith(PLUMBING)), "the model")
        if self.selection.strict:
            raise UserError(
                f"{self.selection.backend} cannot run the attention of {caller}: {reason}. "
                "Turn strict off to leave it to ComfyUI."
            )
        if (note := f"The attention of {caller} was left to ComfyUI: {reason}.") not in self.notes:
            self.notes.append(note)

    def routed(self, call: Call, function: AttentionFunction | None) -> tuple[Request, Call]:
        """What the selection asks for this call, and the call with ComfyUI's function to fall back to."""
        assert self.requests is not None
        if function and self.is_sampling and not _holds_too_many_scores(function, call):
            call = call._replace(host=host_for(function))
        is_cross = self.has_cross_attention and call.query.shape[2] != call.key.shape[2]
        return self.requests[is_cross][not self.is_sampling or needs_full_precision(call.extras or {})], call

    def plan_of(self, call: Call, function: AttentionFunction | None) -> Plan | None:
        """What has just served this call, where that was a backend and took it whole."""
        if self.requests is None:
            return None
        request, call = self.routed(call, function)
        return planned(self._dense_if_due(request, call), call)

    def _dense_if_due(self, request: Request, call: Call) -> Request:
        if self.sparse and request.backend == SPARSE_NAME and self.sparse.is_dense:
            # Always on takes the place of a checkpoint's or a flag's INT8, so it has to win the race against that.
            return request._replace(backend=AUTO_QUANTIZED if self.yields_to_packs else dense_name(call.query.device))
        return request

    def _dispatch(self, call: Call, function: AttentionFunction | None, spare_query: bool) -> Tensor:
        if self.requests is None:
            if function is None:
                return self.pass_on(HOST, torch_sdpa.run_prepared, call)
            taker, function = self.without_us(function, call.extras or {})
            return self.pass_on(taker, run_on, function, call)
        request, call = self.routed(call, function)
        if self.sparse and request.backend == SPARSE_NAME and self.sparse.is_dense:
            self.sparse.take_hints(call)
            request = self._dense_if_due(request, call)
        spare_query = spare_query and call.value.shape[3] == call.query.shape[3]
        recording = allocation_graph.recording() and not (call.query.is_cuda and _is_capturing())
        if not spare_query and not recording:
            return self._on_backend(request, call, 0)

        batch, heads, queries, _ = call.query.shape
        out = call.query
        if not spare_query:
            out = out.new_empty(batch, queries, heads, call.value.shape[3]).transpose(1, 2)
        with allocation_graph.paused() if recording else contextlib.nullcontext():
            views = self._in_groups(request, call, out)
        if recording and any(view() is not None for view in views):
            gc.collect()  # A backend's traceback holds the inputs, which must not outlive their block.
        return out

    def _in_groups(self, request: Request, call: Call, out: Tensor) -> list[weakref.ref[Tensor]]:
        views = []
        for heads, group in head_groups.groups(call):
            out[:, heads] = self._on_backend(request, group, heads.start)
            views.append(weakref.ref(group.query))
            if heads.start and (plan := planned(request, group)):
                self.count(plan.backend.name, -1)  # The guard counts each group as a call.
                self.handed_over[plan.backend.name] -= plan.handed_over
        return views

    def _on_backend(self, request: Request, call: Call, first_head: int) -> Tensor:
        """`call` is number `self.calls - 1` of this pass, or the group of its heads that starts at `first_head`."""
        if self.sparse is None or request.backend != SPARSE_NAME:
            return attend(request, call)
        with sparse_memory.standing_at(self.sparse.place(call, (self.calls, first_head), self.lessons)):
            return attend(request, call)


def needs_full_precision(options: Mapping[str, Any]) -> bool:
    # An upcast asks for scores in float32, which is how every full-precision backend computes them.
    return options.get("low_precision_attention") is False or options.get("attn_precision") == torch.float32


def _holds_too_many_scores(function: AttentionFunction, call: Call) -> bool:
    return getattr(function, "__name__", "") in HOLDING_ALL_SCORES and call.pairs > torch_sdpa.MAX_SCORES


def _is_capturing() -> bool:
    return torch.cuda.is_current_stream_capturing()


def _requests(selection: Selection) -> list[list[Request]]:
    """Indexed by "is cross attention", then by "needs full precision"."""
    densities = selection.density, None  # A prompt's few keys are never thinned out.
    return [
        [
            Request(backend, selection.strict, selection.tile, full, selection.max_error, density)
            for full in (False, True)
        ]
        for backend, density in zip(selection.backends, densities, strict=True)
    ]


class _Current(threading.local):
    evaluation: Evaluation | None = None
    guard: Guard | None = None


current = _Current()  # per thread, since ComfyUI evaluates on each of several GPUs in a thread of its own
