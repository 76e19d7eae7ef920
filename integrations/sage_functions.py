"""SageAttention 2's public functions, with its arguments in its order, on the pack's kernels.

Its arguments for how to quantise and what to sum in choose among its own kernels, and change nothing here.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..attention_backends import dispatch
from ..attention_backends.adapters.sparse_triton import dense_name
from ..attention_backends.call import Call
from ..attention_backends.function.public import attention_by
from ..attention_backends.names import AUTO, SAGE_NAME
from ..attention_backends.notices import log_once
from ..attention_backends.plan import Request
from ..attention_backends.registry import BACKENDS
from ..system.errors import UserError

__all__ = [
    "sageattn",
    "sageattn_qk_int8_pv_fp8_cuda",
    "sageattn_qk_int8_pv_fp8_cuda_sm90",
    "sageattn_qk_int8_pv_fp16_cuda",
    "sageattn_qk_int8_pv_fp16_triton",
    "sageattn_varlen",
]

FP8_NAME, FASTEST = "sage_triton_fp8", "fastest"
# Of other attention functions. The real package drops these in silence, and so computes something else.
UNSERVED = {"dropout_p": 0, "softcap": 0, "window_size": (-1, -1), "alibi_slopes": None}

serve: Callable[[Request, Call], Tensor] = dispatch.attend  # ComfyUI's side swaps it, to count a run's calls.


def sageattn(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    tensor_layout: str = "HND",
    is_causal: bool = False,
    sm_scale: float | None = None,
    return_lse: bool = False,
    *,
    attn_mask: Tensor | None = None,  # ComfyUI looks for this name, and else leaves masked calls to PyTorch.
    **kwargs: Any,
) -> Any:
    return _attend(q, k, v, tensor_layout, is_causal, sm_scale, return_lse, FASTEST, attn_mask=attn_mask, **kwargs)


def sageattn_qk_int8_pv_fp16_triton(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    tensor_layout: str = "HND",
    quantization_backend: str = "triton",
    is_causal: bool = False,
    attn_mask: Tensor | None = None,
    sm_scale: float | None = None,
    smooth_k: bool = True,
    return_lse: bool = False,
    **kwargs: Any,
) -> Any:
    return _attend(q, k, v, tensor_layout, is_causal, sm_scale, return_lse, attn_mask=attn_mask, **kwargs)


def _named_after_cuda(name: str, wanted: str) -> Callable[..., Any]:
    def function(
        q: Tensor,
        k: Tensor,
        v: Tensor,
        tensor_layout: str = "HND",
        is_causal: bool = False,
        qk_quant_gran: str = "per_thread",
        sm_scale: float | None = None,
        pv_accum_dtype: str = "fp32",
        smooth_k: bool = True,
        smooth_v: bool = False,
        return_lse: bool = False,
        **kwargs: Any,
    ) -> Any:
        return _attend(q, k, v, tensor_layout, is_causal, sm_scale, return_lse, wanted, **kwargs)

    function.__name__ = function.__qualname__ = name
    return function


sageattn_qk_int8_pv_fp16_cuda = _named_after_cuda("sageattn_qk_int8_pv_fp16_cuda", SAGE_NAME)
sageattn_qk_int8_pv_fp8_cuda = _named_after_cuda("sageattn_qk_int8_pv_fp8_cuda", FP8_NAME)


def sageattn_qk_int8_pv_fp8_cuda_sm90(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    tensor_layout: str = "HND",
    is_causal: bool = False,
    qk_quant_gran: str = "per_thread",
    sm_scale: float | None = None,
    pv_accum_dtype: str = "fp32+fp32",
    smooth_k: bool = True,
    return_lse: bool = False,
    **kwargs: Any,
) -> Any:
    return _attend(q, k, v, tensor_layout, is_causal, sm_scale, return_lse, FP8_NAME, **kwargs)


@torch.compiler.disable  # It reads the lengths from the GPU.
def sageattn_varlen(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    is_causal: bool = False,
    sm_scale: float | None = None,
    smooth_k: bool = True,
    **kwargs: Any,
) -> Tensor:
    """Sequences packed as tokens, heads, head size. Neighbours of equal lengths run as one batch."""
    if not q.ndim == k.ndim == v.ndim == 3 or len(k) != len(v):
        raise UserError(f"sageattn_varlen takes tokens, heads and head size, not {_shapes(q, k, v)}.")
    query_spans, key_spans = _spans(cu_seqlens_q, len(q), "cu_seqlens_q"), _spans(cu_seqlens_k, len(k), "cu_seqlens_k")
    if len(query_spans) != len(key_spans):
        raise UserError(f"cu_seqlens_q has {len(query_spans)} sequences, and cu_seqlens_k {len(key_spans)}.")
    out = q.new_zeros(*q.shape[:2], v.shape[2])
    sequences = zip(query_spans, key_spans, strict=True)
    for (queries, keys), alike in itertools.groupby(sequences, lambda spans: tuple(map(len, spans))):
        batch = list(alike)
        rows, columns = (slice(first.start, last.stop) for first, last in zip(batch[0], batch[-1], strict=True))
        if queries and keys:
            qs, ks, vs = (tensor.unflatten(0, (len(batch), -1)) for tensor in (q[rows], k[columns], v[columns]))
            part = sageattn_qk_int8_pv_fp16_triton(qs, ks, vs, "NHD", is_causal=is_causal, sm_scale=sm_scale, **kwargs)
            out[rows] = part.flatten(0, 1)
    return out


def _spans(cumulative: Tensor, tokens: int, name: str) -> list[range]:
    ends = cumulative.tolist() if cumulative.ndim == 1 and not cumulative.is_floating_point() else []
    if not ends or any(start > end for start, end in itertools.pairwise([0, *ends, tokens])):
        raise UserError(f"{name} must be whole numbers that rise from 0 to the {tokens} tokens, not {cumulative}.")
    return [range(start, end) for start, end in itertools.pairwise(ends)]


def _attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    layout: str,
    causal: bool,
    sm_scale: float | None,
    return_lse: bool,
    wanted: str = SAGE_NAME,
    /,
    attn_mask: Tensor | None = None,
    scale: float | None = None,  # from code that puts sageattn in the place of PyTorch's function
    **others: Any,
) -> Any:
    if layout not in ("HND", "NHD"):
        raise UserError(f'tensor_layout is "HND" or "NHD", not {str(layout)[:40]!r}. Give a mask as attn_mask=mask.')
    if not q.ndim == k.ndim == v.ndim == 4:
        raise UserError(f"sageattn takes tensors of four dimensions, not {_shapes(q, k, v)}.")
    for name, neutral in UNSERVED.items():
        if (given := others.get(name)) is not None and (isinstance(given, Tensor) or given != neutral):
            raise UserError(f"SageAttention has no {name}. Choose another attention in the node that asks for it.")
    if layout == "NHD":
        q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
    request = Request(_backend(q.device, wanted), waits=True)
    scale = scale if sm_scale is None else sm_scale
    with torch.autocast("cuda" if q.is_cuda else "cpu", enabled=False):  # The result has Q's dtype.
        result = attention_by(request, q, k, v, attn_mask, 0.0, causal, scale, True, return_lse, serve)
    out = result[0] if return_lse else result
    out = (out.transpose(1, 2) if layout == "NHD" else out).contiguous()
    return (out, result[1]) if return_lse else out


@torch.compiler.assume_constant_result
def _backend(device: torch.device, wanted: str) -> str:
    return _backend_on(device, wanted)


@functools.cache
def _backend_on(device: torch.device, wanted: str) -> str:
    """A shared workflow's call of sageattn is not its user's choice of a kernel that may freeze the GPU."""
    if reason := BACKENDS[SAGE_NAME].why_only_by_name(device):
        log_once(f"Calls of sageattention run on {AUTO}: {reason}.")
        return AUTO
    if wanted == FASTEST:
        return dense_name(device)
    return SAGE_NAME if BACKENDS[wanted].why_unavailable(device) else wanted


def _shapes(*tensors: Tensor) -> str:
    return ", ".join(str(list(tensor.shape)) for tensor in tensors)
