"""Brings tensors and masks into the forms that kernels other than ours can take."""

from __future__ import annotations

import torch
from torch import Tensor

from ..call import Call

ALIGNMENT = 8  # elements


def aligned(tensor: Tensor) -> Tensor:
    """The tensor, or a copy whose rows can be loaded as vectors. A misaligned load ends the GPU's context."""
    batch, head, row, channel = tensor.stride()
    if channel == 1 and (batch | head | row) % ALIGNMENT == 0 and tensor.data_ptr() % 16 == 0:
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


def compact(mask: Tensor) -> Tensor:
    """Undo `expand`, so that work on the mask costs no more than it holds."""
    strides = mask.stride()
    return mask[tuple(slice(None if stride else 1) for stride in strides)] if 0 in strides else mask


def with_causal_mask(call: Call, first_query: int = 0) -> Call:
    """The same call with its causality written into the mask. Its rows start at `first_query`."""
    query, key, mask = call.query, call.key, call.mask
    seen = torch.ones(1, 1, query.shape[2], key.shape[2], dtype=torch.bool, device=query.device).tril_(first_query)
    if mask is not None:
        seen = compact(mask) & seen if mask.dtype == torch.bool else torch.where(seen, compact(mask), -torch.inf)
    return call._replace(mask=seen, causal=False)


def additive_in(dtype: torch.dtype, mask: Tensor) -> Tensor:
    """An additive mask in `dtype`, whose finite values stay finite there and when scaled by log2(e)."""
    lowest = max(torch.finfo(dtype).min, torch.finfo(torch.float32).min / 4)
    if mask.dtype == dtype == torch.float16:
        return mask
    mask = compact(mask)
    return torch.where(mask.isinf(), mask, mask.to(torch.promote_types(mask.dtype, dtype)).clamp_min(lowest)).to(dtype)


def zero_blind_rows(out: Tensor, mask: Tensor) -> Tensor:
    """Rows that see no key give zeros, where some kernels give NaN or a mean."""
    mask = compact(mask)
    blind = ~mask.any(3, keepdim=True) if mask.dtype == torch.bool else mask.amax(3, keepdim=True) == -torch.inf
    return out.masked_fill(blind, 0) if out.requires_grad else out.masked_fill_(blind, 0)
