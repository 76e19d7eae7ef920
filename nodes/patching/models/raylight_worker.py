"""The selector's work inside a Raylight worker: which step it is, and what to log after a run."""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Hashable
from typing import Any

from torch import Tensor

from comfy.patcher_extension import WrappersMP

from ....attention_backends import dispatch
from ....attention_backends.adapters.sparse_triton import dense_name
from ....attention_backends.call import Call
from ....attention_backends.names import SPARSE_NAME
from ....attention_backends.notices import logger
from ....attention_backends.plan import Request
from ....attention_backends.state import sparse_memory
from ....integrations import raylight
from ..forward_pass.selection import Selection
from ..forward_pass.sparse.sparsity import SparsePass, SparseRun
from .sampling import WRAPPER_KEY, step_of


def patch_model(model: Any, **choice: Any) -> Any:
    worker = Worker(Selection(**choice))
    model, processor = raylight.patched(model, worker.serve)
    wrappers = {
        # A lambda survives the deep copies that some samplers make of the options.
        WrappersMP.OUTER_SAMPLE: lambda *args, **kwargs: worker.sample(*args, **kwargs),
        WrappersMP.APPLY_MODEL: lambda *args, **kwargs: worker.apply_model(processor, *args, **kwargs),
    }
    for place, wrapper in wrappers.items():
        model.remove_wrappers_with_key(place, WRAPPER_KEY)
        model.add_wrapper_with_key(place, WRAPPER_KEY, wrapper)
    return model


class Worker:
    def __init__(self, selection: Selection) -> None:
        self.selection = selection
        self.calls: Counter[str] = Counter()
        self.sparse_run: SparseRun | None = None
        self.sparse: SparsePass | None = None
        self.lessons: dict[Hashable, sparse_memory.Lesson] = {}
        self.position = 0  # of the next call in its pass

    def sample(self, executor: Any, *args: Any, **kwargs: Any) -> Any:
        self.calls.clear()
        try:
            result = executor(*args, **kwargs)
            self._report()
            return result
        finally:
            self.sparse_run = self.sparse = None

    def apply_model(
        self,
        processor: raylight.Processor,
        executor: Any,
        x: Tensor,
        t: Tensor,
        c_concat: Any,
        c_crossattn: Any,
        control: Any,
        transformer_options: dict[str, Any],
        **conditioning: Any,
    ) -> Any:
        options, self.lessons, self.position = transformer_options, {}, 0
        if self.selection.is_sparse and (schedule := options.get("sample_sigmas")) is not None:
            self.sparse_run = self.sparse_run or SparseRun(self.selection, executor.class_obj.model_sampling)
            self.sparse = self.sparse_run.begin("model", options, step_of(options.get("sigmas", t), schedule))
        with raylight.forward_pass(processor, options):
            result = executor(x, t, c_concat, c_crossattn, control, options, **conditioning)
        if self.sparse_run:
            self.sparse_run.memory.adopt(self.lessons)
        return result

    def serve(self, call: Call) -> Tensor:
        """Never strict, since an error in one worker would leave the others waiting."""
        selection, sparse = self.selection, self.sparse
        self.position += 1
        request = Request(selection.backend)
        if selection.backend == SPARSE_NAME:
            request = Request(SPARSE_NAME, max_error=selection.max_error, density=selection.density)
        if sparse and sparse.is_dense:
            request, sparse = Request(dense_name(call.query.device)), None
        place = sparse.place(call, self.position, self.lessons) if sparse else None
        with sparse_memory.standing_at(place) if place else contextlib.nullcontext():
            out = dispatch.attend(request, call)
        plan = dispatch.planned(request, call)
        self.calls[plan.backend.name if plan else request.backend] += 1
        return out

    def _report(self) -> None:
        if not self.calls:
            logger.warning(
                "Attention Pack: no call came through Raylight's hook. It needs a ulysses_degree or ring_degree "
                "above 1, and no later node that replaces the attention."
            )
            return
        text = ", ".join(f"{name} {count}" for name, count in self.calls.most_common())
        if self.sparse_run and (sparse := self.sparse_run.report()):
            text += f". {sparse['text']}"
        logger.info("Attention Pack: this Raylight worker's calls: %s", text)
