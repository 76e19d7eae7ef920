"""Inputs that any backend can be expected to get right, for telling a broken backend from an odd input."""

from __future__ import annotations

import torch
from torch import Tensor

from ..call import Call
from ..calls import pieces
from ..calls.operands import compact

MOST_ELEMENTS = 1 << 25  # of Q or K. A larger call gives up batches and heads, but keeps its lengths.
LARGEST_BIAS = 4.0
SCALE_RANGE = 4.0  # around 1/sqrt(head size)
OTHER_TOKENS = 128


def like(call: Call) -> Call:
    """The same kind of call, with standard normal numbers."""
    batches, heads, queries, head_size = call.query.shape
    keys = call.key.shape[2]
    planes = max(MOST_ELEMENTS // (max(queries, keys) * head_size), 1)
    call = pieces.corner(call, min(max(planes // heads, 1), batches), min(planes, heads), queries, keys)
    mask = call.mask
    if mask is not None and mask.is_floating_point():
        bias = compact(mask.detach())
        mask = bias.clamp(-LARGEST_BIAS, LARGEST_BIAS).masked_fill_(bias.isneginf(), -torch.inf).expand_as(mask)
    is_usual = 1 / SCALE_RANGE <= call.softmax_scale * head_size**0.5 <= SCALE_RANGE
    query, key, value = _normal([tensor.shape for tensor in call.tensors], call.query)
    return call._replace(query=query, key=key, value=value, mask=mask, scale=call.scale if is_usual else None)


def unlike(call: Call) -> Call:
    """A small call of another kind."""
    shape = 1, 2, OTHER_TOKENS, 128 if call.query.shape[3] == 64 else 64
    return Call(*_normal([shape] * 3, call.query))


def _normal(shapes: list[tuple[int, ...]], model: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """In ComfyUI's order in memory. The caller's random state stays as it is."""
    generator = torch.Generator(model.device).manual_seed(0)
    query, key, value = (
        model.new_empty(batches, tokens, heads, size).normal_(generator=generator).transpose(1, 2)
        for batches, heads, tokens, size in shapes
    )
    return query, key, value
