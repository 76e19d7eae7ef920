"""`attention_pack.attention`: PyTorch's scaled_dot_product_attention, on a backend of the caller's choice."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.nn.functional import scaled_dot_product_attention

from ...system.errors import UserError
from ..call import Call
from ..calls.input_errors import check_call
from ..dispatch import attend
from ..names import AUTO_NAMES, BACKEND_NAMES, SPARSE_NAME, check_name, check_sparsity
from ..notices import log_once
from ..plan import Refused, Request
from . import graph_op
from .shapes import as_four_dimensional

PYTORCH_SERVES = (*AUTO_NAMES, "sdpa")


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
    backend: str = "auto",
    strict: bool = False,
    max_error: float | None = None,
    density: float | None = None,
    return_lse: bool = False,
) -> Any:
    """What `torch.nn.functional.scaled_dot_product_attention` computes, on `backend`.

    A call that the backend cannot take falls back to a full-precision one, or with `strict` raises ValueError.
    For sparse_triton, `max_error` is the relative error that a head may have; or `density` the share of exact blocks.
    With `return_lse` the result is a pair: the output, and each row's log-sum-exp in float32.
    """
    if backend not in BACKEND_NAMES or max_error is not None or density is not None:
        check_request(backend, max_error, density)
    request = Request(backend, strict, None, False, max_error, density)
    return attention_by(request, query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa, return_lse)


def attention_by(
    request: Request,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    return_lse: bool = False,
    serve: Callable[[Request, Call], Tensor] = attend,
) -> Any:
    """`attention`, for a request that has been checked."""
    backend, strict = request.backend, request.strict
    if not 0 <= dropout_p <= 1:
        raise UserError(f"dropout_p is a probability, from 0 to 1, not {dropout_p}.")
    if scale is not None and not -math.inf < scale < math.inf:
        raise UserError(f"scale must be a finite number, or None for 1/sqrt(head size), not {scale}.")
    tensors = (query, key, value) if attn_mask is None else (query, key, value, attn_mask)
    if reason := _only_for_pytorch(tensors, dropout_p):
        if return_lse:
            raise UserError(f"return_lse is not available for this call: {reason}.")
        if backend not in PYTORCH_SERVES and strict:
            raise Refused(f"{backend} cannot run this call: {reason}. Choose sdpa, or turn strict off.")
        if backend not in PYTORCH_SERVES and not is_compiling():
            log_once(f"{backend} falls back to sdpa: {reason}.")
        return scaled_dot_product_attention(
            query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
        )

    device_type = "cuda" if query.is_cuda else "cpu"
    if torch.is_autocast_enabled(device_type):
        dtype = torch.get_autocast_dtype(device_type)
        query, key, value = (x if x.dtype == torch.float64 else x.to(dtype) for x in (query, key, value))
    if scale is not None and scale <= 0:  # Most kernels take the maximum before they scale.
        query, scale = (-query, -scale) if scale else (query * 0, 1.0)
    query, key, value, mask, leading = as_four_dimensional(query, key, value, attn_mask, enable_gqa)
    call = Call(query, key, value, mask, bool(is_causal), scale, None, None, dropout_p)
    if not query.dtype == key.dtype == value.dtype or not query.device == key.device == value.device:
        check_call(call)  # The rest is checked once per shape.
    if is_compiling():
        name = f"{backend} {request.max_error or 0} {request.density or 0}"
        arguments = query, key, value, mask, call.causal, scale, "api", name, [strict, request.waits]
        out, lse = _attend_in_graph_with_lse(*arguments) if return_lse else (_attend_in_graph(*arguments), None)
        out = out.transpose(1, 2)
    else:
        call = call.with_lse() if return_lse else call
        out, lse = serve(request, call), call.lse
    if len(leading) != 2:
        out = out.reshape(*leading, *out.shape[2:])
    return out if lse is None else (out, lse.reshape(out.shape[:-1]))


def check_request(backend: str, max_error: float | None, density: float | None) -> None:
    check_name(backend)
    if backend != SPARSE_NAME and (max_error is not None or density is not None):
        raise UserError(f"max_error and density are for backend={SPARSE_NAME!r}, and {backend} has no use for them.")
    if max_error is not None and density is not None:
        raise UserError("Give max_error or density, not both: a fixed density has whatever error it has.")
    check_sparsity(max_error, density)


def _only_for_pytorch(tensors: tuple[Any, ...], dropout_p: float) -> str | None:
    for tensor in tensors:
        if (type(tensor) is not Tensor and _is_special(tensor)) or tensor.is_nested or tensor.is_meta:
            return "it takes only ordinary, dense tensors"
    if not is_compiling() and torch._C._are_functorch_transforms_active():
        return "it does not work inside vmap and the other torch.func transforms"
    if is_compiling() and (dropout_p or (torch.is_grad_enabled() and any(x.requires_grad for x in tensors))):
        return "under torch.compile it has neither dropout nor gradients"
    return None


def _is_special(tensor: Any) -> bool:
    """Whether it is of a subclass that gives SDPA a meaning of its own. While tracing, ordinary ones are fakes."""
    if not isinstance(tensor, Tensor):
        raise UserError(f"query, key, value and attn_mask must be tensors, and one is {type(tensor).__name__}.")
    name = type(tensor).__name__
    return name != "Parameter" and not (is_compiling() and name in ("FakeTensor", "FunctionalTensor"))


def _receive(call: Call, name: str, flags: list[bool]) -> Tensor:
    backend, max_error, density = name.split()
    strict, waits = flags
    return attend(Request(backend, strict, None, False, float(max_error) or None, float(density) or None, waits), call)


graph_op.RECEIVERS["api"] = _receive
_attend_in_graph = graph_op.registered()
_attend_in_graph_with_lse = graph_op.registered_with_lse()
