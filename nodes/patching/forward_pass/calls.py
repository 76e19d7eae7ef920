"""Translates between ComfyUI's attention calls and the backends' B, H, N, D calls."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from ....attention_backends.auto.host import Host
from ....attention_backends.call import Call
from ....attention_backends.calls.operands import additive_in

AttentionFunction = Callable[..., Tensor]
HOOK = "optimized_attention_override"
SDPA_FUNCTION = "attention_pytorch"
QUANTIZING_WORDS = ("sage", "int8")


class ObservedCall(NamedTuple):
    call: Call
    step: int
    index: int  # type: ignore[assignment]  # counts the calls of one evaluation
    run: object  # the same for all calls of one sampling run


Observer = Callable[[ObservedCall, Callable[[], Tensor]], Tensor]


def split_heads(query: Tensor, key: Tensor, value: Tensor, heads: int) -> tuple[Tensor, Tensor, Tensor]:
    """B, N, H·D to views in B, H, N, D. K and V may have fewer heads."""
    batch, queries, width = query.shape
    _, keys, key_width = key.shape
    head_size = width // heads
    key_heads = key_width // head_size
    return (
        query.view(batch, queries, heads, head_size).transpose(1, 2),
        key.view(batch, keys, key_heads, head_size).transpose(1, 2),
        value.view(batch, keys, key_heads, value.shape[2] // key_heads).transpose(1, 2),
    )


def by_heads(
    query: Tensor, key: Tensor, value: Tensor, heads: int, mask: Tensor | None, split_already: bool
) -> tuple[Tensor, Tensor, Tensor, Tensor | None] | None:
    """The operands as a Call holds them. None where they have a form that only ComfyUI's function can read."""
    if split_already:
        if not query.ndim == key.ndim == value.ndim == 4:
            return None
        if key.shape[0] == value.shape[0] == 1 < query.shape[0]:
            key, value = key.expand(query.shape[0], -1, -1, -1), value.expand(query.shape[0], -1, -1, -1)
        if not query.shape[0] == key.shape[0] == value.shape[0]:
            return None
    else:
        if query.ndim != 3 or key.ndim < 3 or value.ndim < 3 or not query.shape[0] == key.shape[0] == value.shape[0]:
            return None
        if key.ndim > 3 or value.ndim > 3:  # SD3's V is B, N, H, D.
            key, value = key.flatten(2), value.flatten(2)
        query, key, value = split_heads(query, key, value, heads)
    if not query.dtype == key.dtype == value.dtype:
        key, value = key.to(query.dtype), value.to(query.dtype)
    if mask is not None:
        mask = four_dimensional(mask)
        scores = (*query.shape[:3], key.shape[2])
        if mask.ndim != 4 or any(size != 1 and size != full for size, full in zip(mask.shape, scores, strict=True)):
            return None
    return query, key, value, mask


def four_dimensional(mask: Tensor) -> Tensor:
    # ComfyUI's three dimensions are B, Nq, Nk, where broadcasting would read H, Nq, Nk.
    return mask.unsqueeze(1) if mask.ndim == 3 else mask[(None,) * (4 - mask.ndim)]


@functools.lru_cache(maxsize=32)
def host_for(function: AttentionFunction) -> Host:
    """ComfyUI's attention function as the last fallback. One object per function, since plans are keyed by it."""
    name = getattr(function, "__name__", "attention")
    quantized = any(word in name for word in QUANTIZING_WORDS)
    return Host(name, functools.partial(run_on, function), quantized=quantized, uses_sdpa=name == SDPA_FUNCTION)


def run_on(function: AttentionFunction, call: Call) -> Tensor:
    """Hands a call to a function with ComfyUI's signature."""
    takes_boolean_masks = getattr(function, "__name__", "") == SDPA_FUNCTION
    query, mask, live_rows = call.query, call.mask, None
    if mask is not None:
        if mask.dtype != torch.bool:
            mask = additive_in(query.dtype, mask)
        elif not takes_boolean_masks:
            # The other functions add a boolean mask to the scores, and turn a row of -inf into NaN.
            live_rows = mask.any(-1, keepdim=True)
            mask = torch.zeros_like(mask, dtype=query.dtype).masked_fill_(~mask & live_rows, -torch.inf)
        if not takes_boolean_masks:
            mask = mask.expand(-1, -1, query.shape[2], call.key.shape[2])
    options = call.extras or {"_inside_attn_wrapper": True}
    heads = query.shape[1]
    out = function(query, call.key, call.value, heads, mask, skip_reshape=True, skip_output_reshape=True, **options)
    if out.ndim == 3:  # attention_pytorch ignores skip_output_reshape on very large batches.
        out = out.unflatten(2, (heads, -1)).transpose(1, 2)
    return out if live_rows is None else out * live_rows
