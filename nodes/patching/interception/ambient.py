"""The attention that a node runs outside any forward pass that the pack knows: a wrapper's own sampler, an upscaler."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator

import torch
from torch import Tensor

import comfy.model_management

from ....attention_backends import dispatch
from ....attention_backends.adapters.bases import torch_sdpa
from ....attention_backends.adapters.sparse_triton import dense_name
from ....attention_backends.call import Call
from ....attention_backends.names import AUTO, AUTO_NAMES, HOST, SPARSE_NAME
from ....attention_backends.plan import Plan, Request, pairs_per_launch
from ..forward_pass.calls import AttentionFunction, run_on
from ..forward_pass.evaluation import Evaluation, current, needs_full_precision
from ..forward_pass.selection import Selection
from ..timing.clock import Clock, TimedEvaluation

LEAST_QUANTIZED_QUERIES = 2048  # Text encoders have fewer.
# The guard waits for each call. That costs more than any backend gains on one below this part of the longest launch,
# which is some 0.2 ms at the GPU's full rate.
SMALL_CALL_SHARE = 500


class NodeEvaluation(TimedEvaluation):
    """A node cannot be run twice, so each call is a pass of its own: one that gives NaN is made again at once."""

    def __init__(self, backend: str, exact_backend: str) -> None:
        super().__init__(Selection(backend))
        self.clock = Clock()
        self.yields_to_packs = True
        self._device_type = comfy.model_management.get_torch_device().type
        self._exact = Request(exact_backend, full_precision=True, waits=True)
        # Sparse attention has to know the step, and which tokens are the prompt's.
        dense = dense_name(comfy.model_management.get_torch_device())
        self._lossy = Request(dense if backend == SPARSE_NAME else backend, waits=True)
        self._asked: Request | None = None

    @property
    def is_sampling(self) -> bool:
        return False

    def attend(self, call: Call, function: AttentionFunction | None, spare_query: bool = False) -> Tensor:
        if call.query.device.type == self._device_type and not self._is_too_small(call):
            return super().attend(call, function, False)  # A second try needs the query.
        if function:
            return self.pass_on(HOST, run_on, function, call)
        return self.pass_on(HOST, torch_sdpa.run_prepared, call)

    def attend_as(self, request: Request, call: Call) -> Tensor:
        """For a node that has chosen its backend, by calling the pack's `sageattention`."""
        self._asked = request
        try:
            return super().attend(call, None)
        finally:
            self._asked = None

    def plan_of(self, call: Call, function: AttentionFunction | None) -> Plan | None:
        return dispatch.planned(self._asked or self._request_for(call), call)

    def _is_too_small(self, call: Call) -> bool:
        chosen_for_speed = self._request_for(call).backend in AUTO_NAMES
        return chosen_for_speed and call.query.is_cuda and call.pairs * SMALL_CALL_SHARE < pairs_per_launch(call)

    def _request_for(self, call: Call) -> Request:
        """Nothing says whose call this is. A VAE has one head; a text encoder is short, masked or causal."""
        _, heads, queries, _ = call.query.shape
        is_denoiser = heads > 1 and queries >= LEAST_QUANTIZED_QUERIES and call.mask is None and not call.causal
        return self._lossy if is_denoiser and not needs_full_precision(call.extras or {}) else self._exact

    def _on_backend(self, request: Request, call: Call, first_head: int) -> Tensor:
        request = self._asked or self._request_for(call)
        out = dispatch.attend(request, call)
        plan = dispatch.planned(request, call)
        if not first_head:
            self.count(plan.backend.name if plan else AUTO)
        if plan and plan.note and plan.note not in self.notes:
            self.notes.append(plan.note)
        return out


class _Ambient(threading.local):
    evaluation: NodeEvaluation | None = None


_ambient = _Ambient()


@contextlib.contextmanager
def standing(evaluation: NodeEvaluation | None) -> Iterator[None]:
    outer, _ambient.evaluation = _ambient.evaluation, evaluation
    try:
        yield
    finally:
        _ambient.evaluation = outer


def evaluation_in_force() -> Evaluation | None:
    """ComfyUI runs nodes in inference mode. One that needs gradients has to leave it, and is then left alone."""
    return current.evaluation or (_ambient.evaluation if torch.is_inference_mode_enabled() else None)
