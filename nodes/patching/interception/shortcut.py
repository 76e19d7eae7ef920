"""Takes a call that is laid out like an earlier one of its pass straight to the guard's dispatch.

A step of SDXL is bound by Python, and makes 140 calls in four layouts. Working each out anew costs it some 6%.
"""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any, NamedTuple

from torch import Tensor, is_grad_enabled

from ....attention_backends import dispatch
from ....attention_backends.call import Call
from ....attention_backends.plan import Request
from ..forward_pass import allocation_graph
from ..forward_pass.calls import AttentionFunction
from ..forward_pass.evaluation import CallCounter, Evaluation

View = tuple[tuple[int, ...], tuple[int, ...]]  # a shape and strides: one `as_strided` for a view and a transpose


class Shortcut(NamedTuple):
    views: tuple[View, ...]  # of Q, K and V by heads
    request: Request
    host: Any
    signature: Hashable
    counter: CallCounter | None
    out_strides: tuple[int, ...]  # those of an output whose heads can be joined without a copy
    joined: View

    def take(
        self, evaluation: Evaluation, q: Tensor, k: Tensor, v: Tensor, by_heads: bool, options: dict[str, Any]
    ) -> Tensor | None:
        """None: this call has to go the long way. `by_heads` leaves the result as B, H, N, D."""
        (of_q, of_k, of_v), request, host, signature, counter, out_strides, joined = self
        if evaluation.busy or is_grad_enabled() or allocation_graph.recording():
            return None
        if counter:
            if counter.calls + 1 >= counter.next_timed:
                return None
            counter.calls += 1
        q, k, v = q.as_strided(*of_q), k.as_strided(*of_k), v.as_strided(*of_v)
        evaluation.calls += 1
        evaluation.busy = True
        try:
            out = dispatch.attend(request, Call(q, k, v, None, False, options.get("scale"), host, options), signature)
        finally:
            evaluation.busy = False
        if by_heads:
            return out
        return out.as_strided(*joined) if out.stride() == out_strides else out.transpose(1, 2).flatten(2)


def layout_of(
    function: AttentionFunction, q: Tensor, k: Tensor, v: Tensor, heads: int, split: bool, options: dict[str, Any]
) -> Hashable:
    """All that decides the way of an unmasked call. None where that is not known from outside."""
    if not type(q) is type(k) is type(v) is Tensor:
        return None
    precision = q.dtype, k.dtype, v.dtype, options.get("attn_precision"), options.get("low_precision_attention")
    return function, q.shape, k.shape, v.shape, q.stride(), k.stride(), v.stride(), q.device, heads, split, precision


def learn(
    evaluation: Evaluation, layout: Hashable, function: AttentionFunction, given: tuple[Tensor, ...], call: Call
) -> None:
    """`call` is what was made of `given`, ComfyUI's Q, K and V."""
    if is_grad_enabled() or not all(map(_is_view_of, call.tensors, given)):
        return
    request, call = evaluation.routed(call, function)
    views = tuple((tuple(tensor.shape), tensor.stride()) for tensor in call.tensors)
    batch, heads, queries, size = call.out_shape
    width = heads * size
    out_strides, joined = (queries * width, size, width, 1), ((batch, queries, width), (queries * width, width, 1))
    signature, counter = dispatch.signature_of(request, call), evaluation.counter_of(call)
    evaluation.shortcuts[layout] = Shortcut(views, request, call.host, signature, counter, out_strides, joined)


def _is_view_of(view: Tensor, given: Tensor) -> bool:
    return view.dtype == given.dtype and view.data_ptr() == given.data_ptr() != 0
