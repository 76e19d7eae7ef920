"""SDPA takes any number of leading dimensions and broadcasts them. Backends take B, H, N, D."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from ...system.errors import UserError


def as_four_dimensional(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, grouped: bool
) -> tuple[Tensor, Tensor, Tensor, Tensor | None, tuple[int, ...]]:
    """The tensors, as views where that can be, and the result's dimensions ahead of its last two."""
    leading: tuple[int, ...] = ()
    q, k, v = query.shape, key.shape, value.shape
    if len(q) == len(k) == len(v) == 4 and q[0] == k[0] == v[0] and q[1] == k[1] == v[1]:
        leading = q[0], q[1]
    else:
        query, key, value, leading = _broadcast(query, key, value, grouped)
    if mask is not None and (mask.ndim != 4 or len(leading) != 2):
        scores = (*leading, query.shape[2], key.shape[2])
        sizes = zip(reversed(mask.shape), reversed(scores), strict=False)
        if mask.ndim > len(scores) or any(size != 1 and size != full for size, full in sizes):
            raise UserError(f"A mask of shape {list(mask.shape)} does not broadcast to the scores, {list(scores)}.")
        mask = _padded(mask, max(len(scores), 4))
        mask = _merged(mask, leading[:-1] if math.prod(mask.shape[:-3]) > 1 else (1,) * (mask.ndim - 3))
    return query, key, value, mask, leading


def _broadcast(query: Tensor, key: Tensor, value: Tensor, grouped: bool) -> tuple[Tensor, Tensor, Tensor, tuple]:
    originals = query, key, value
    rank = max(query.ndim, key.ndim, value.ndim)
    if min(query.ndim, key.ndim, value.ndim) < (3 if grouped else 2):
        needed = "heads, tokens and channels" if grouped else "tokens and channels"
        raise UserError(f"Each tensor needs dimensions for {needed}: {_describe(*originals)}.")
    query, key, value = (_padded(tensor, max(rank, 4)) for tensor in originals)
    heads, key_heads, value_heads = query.shape[-3], key.shape[-3], value.shape[-3]
    if grouped:
        if heads and (not key_heads or not value_heads or heads % key_heads or heads % value_heads):
            raise UserError(f"The query's heads must be a multiple of the others': {_describe(*originals)}.")
        if not heads:
            key, value = key[..., :0, :, :], value[..., :0, :, :]
        elif key_heads != value_heads:
            key, value = (x.repeat_interleave(heads // x.shape[-3], -3) for x in (key, value))
    else:
        heads = _common_size([heads, key_heads, value_heads], originals, " For grouped heads, pass enable_gqa=True.")
        shared = key_heads if key_heads == value_heads else heads  # One head of K and V is a group of all.
        query, key, value = (
            x.expand(*x.shape[:-3], count, -1, -1) for x, count in ((query, heads), (key, shared), (value, shared))
        )
    batch = tuple(_common_size([x.shape[i] for x in (query, key, value)], originals) for i in range(query.ndim - 3))
    leading = (*batch, heads)[len(batch) + 3 - rank :]
    return _merged(query, batch), _merged(key, batch), _merged(value, batch), leading


def _common_size(sizes: list[int], originals: tuple[Tensor, ...], hint: str = "") -> int:
    others = [size for size in sizes if size != 1]
    if any(size != others[0] for size in others):
        raise UserError(f"The leading dimensions do not broadcast: {_describe(*originals)}.{hint}")
    return others[0] if others else 1


def _padded(tensor: Tensor, rank: int) -> Tensor:
    return tensor[(None,) * (rank - tensor.ndim)]


def _merged(tensor: Tensor, batch: tuple[int, ...]) -> Tensor:
    return torch.flatten(tensor.expand(*batch, -1, -1, -1), 0, -4)


def _describe(query: Tensor, key: Tensor, value: Tensor) -> str:
    return f"query {list(query.shape)}, key {list(key.shape)}, value {list(value.shape)}"
