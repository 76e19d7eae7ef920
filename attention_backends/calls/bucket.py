"""Groups calls of about one size."""

from __future__ import annotations

from typing import NamedTuple

import torch

from ...kernels import HIDING_GAP
from ..call import Call, dtype_name
from .operands import compact

# How many doublings away a measured shape still speaks for a call.
LENGTH_REACH, PLANES_REACH = 2, 3
BIASED = {"key mask": "key bias", "full mask": "pair bias"}
SAMPLED_ROWS = 16


def masking_by_content(call: Call) -> str:
    """Tells a bias from a mask that only hides keys, since they have different winners. Waits for the GPU."""
    mask = call.mask
    if mask is None or not mask.is_floating_point():
        return call.masking
    if not (mask.is_meta or (mask.is_cuda and torch.cuda.is_current_stream_capturing())):
        sample = compact(mask.detach())[-1, -1]
        sample = sample[:: max(len(sample) // SAMPLED_ROWS, 1)]
        if not ((sample != 0) & (sample > -HIDING_GAP)).any():
            return call.masking
    return BIASED[call.masking]


class Bucket(NamedTuple):
    """Calls that are taken to have the same winner. The last three are rounded up to powers of two."""

    dtype: str
    head_size: int
    masking: str
    planes: int  # batch × heads
    queries: int
    keys: int

    @classmethod
    def around(cls, dtype: str, head_size: int, masking: str, planes: int, queries: int, keys: int) -> Bucket:
        return cls(dtype, head_size, masking, *(1 << (size - 1).bit_length() for size in (planes, queries, keys)))

    @classmethod
    def of(cls, call: Call) -> Bucket:
        batches, heads, queries, head_size = call.query.shape
        dtype = dtype_name(call.query.dtype)
        return cls.around(dtype, head_size, call.masking, batches * heads, queries, call.key.shape[2])

    @classmethod
    def by_content(cls, call: Call) -> Bucket:
        return cls.of(call)._replace(masking=masking_by_content(call))

    def distance(self, other: Bucket) -> int | None:
        """In doublings; None if it is out of reach."""
        planes, queries, keys = (abs(a.bit_length() - b.bit_length()) for a, b in zip(self[3:], other[3:], strict=True))
        near = self[:3] == other[:3] and planes <= PLANES_REACH and max(queries, keys) <= LENGTH_REACH
        return planes + 2 * (queries + keys) if near else None

    def __str__(self) -> str:
        return f"{self.dtype} {self.planes}x{self.queries}x{self.keys}x{self.head_size} {self.masking}"
