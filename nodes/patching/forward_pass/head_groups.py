"""Runs a large call a few heads at a time, and writes each result over the queries that it came from.

A backend's output and its quantised or transposed copies then cover a quarter of the heads: with the inputs, a call
peaks at about 3.6 times Q, where SDPA takes 4.
"""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import Tensor

from ....attention_backends.call import Call
from ....attention_backends.calls.pieces import piece

GROUPS = 4
LEAST_BYTES = 64 << 20  # of Q. Below this a quarter of the heads cannot fill a GPU, and there is little to save.


def is_large(query: Tensor) -> bool:
    return query.nbytes >= LEAST_BYTES


def groups(call: Call) -> Iterator[tuple[slice, Call]]:
    """The query heads of each group, and its call."""
    heads, key_heads = call.query.shape[1], call.key.shape[1]
    step = max(key_heads // GROUPS, 1) * (heads // key_heads) if is_large(call.query) else heads
    for first in range(0, heads, step):
        group = slice(first, first + step)
        yield group, piece(call, (slice(None), group, slice(None)))


def may_overwrite(query: Tensor, key: Tensor, value: Tensor) -> bool:
    """Whether no other tensor can see the query's memory. Give it fresh aliases, after dropping the originals.

    A container is meant to be its tensor's only owner, but some models go on using what they put into one.
    """
    memory = query.untyped_storage().data_ptr()
    neighbours = [tensor for tensor in (key, value) if tensor.untyped_storage().data_ptr() == memory]
    if query.requires_grad or _owners(query) != _owners(torch.empty(1)) + len(neighbours):
        return False
    spans = sorted((stride, size) for stride, size in zip(query.stride(), query.shape, strict=True) if size > 1)
    run = reach = 1  # the elements that lie side by side, and all that the dimensions so far span
    pitch = None  # from one run to the next
    for stride, size in spans:
        if stride < reach or (pitch and stride % pitch):
            return False
        if stride == run and not pitch:
            run *= size
        else:
            pitch = pitch or stride
        reach = stride * size
    # In a fused projection, K and V lie in the gaps between the query's runs.
    return all(
        pitch
        and (other.shape, other.stride()) == (query.shape, query.stride())
        and run <= (other.storage_offset() - query.storage_offset()) % pitch <= pitch - run
        for other in neighbours
    )


def _owners(tensor: Tensor) -> int:
    return torch._C._storage_Use_Count(tensor.untyped_storage()._cdata)
