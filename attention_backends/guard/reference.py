"""The right output for a few rows of every head, in float32, and how far an output is from it."""

from __future__ import annotations

import functools
import math
from typing import NamedTuple

import torch
from torch import Tensor

from ...kernels import HIDING_GAP
from ..backend import Tolerance
from ..call import Call

ROWS = 16
KEYS_PER_STEP = 8192  # Only this much of each head's K or V is ever held in float32.
# Heads are taken together, to save launches: as many as have this many keys, or else this part of them all.
KEYS_PER_GROUP, MOST_GROUPS = 1 << 15, 8
ROUNDING_ALLOWANCE = 2.0
SWAMPING_BIAS = -1e3  # A row that is below this throughout loses its scores to rounding, differently in each kernel.


class Sample(NamedTuple):
    place: tuple[int, slice, slice]  # the batch, heads and rows
    expected: Tensor
    judged: Tensor | None  # per row
    size: Tensor  # per head


class Reference:
    """Each `turn` picks another batch and other rows.

    `with_ends` adds the last batch, down to its last row, where ragged tiles and wrapped offsets show.
    """

    def __init__(self, call: Call, turn: int = 0, with_ends: bool = True) -> None:
        self.call = call
        batches, heads, queries, _ = call.query.shape
        _, key_heads, keys, _ = call.key.shape
        step = max(queries // ROWS, 1) | 1  # Odd, so that the rows fall in every place of a tile.
        starts = {(turn % batches, turn // batches % step): None}
        if with_ends:
            starts[batches - 1, (queries - 1) % step] = None
        together = max(KEYS_PER_GROUP // keys, -(-key_heads // MOST_GROUPS)) * (heads // key_heads)
        self.samples = [
            self._sample((batch, slice(head, min(head + together, heads)), slice(row, None, step)))
            for batch, row in starts
            for head in range(0, heads, together)
        ]

    @property
    def is_finite(self) -> bool:
        """Whether there is a right answer to compare with."""
        return math.isfinite(torch.cat([sample.size for sample in self.samples]).amax().item())

    def errors(self, out: Tensor) -> Tensor:
        """Each sampled head's relative error, without waiting for the GPU."""
        return _joined([_errors(sample, out.detach()[sample.place]) for sample in self.samples], 0)

    def error(self, out: Tensor) -> float:
        return self.errors(out).amax().item()

    def allows(self, error: float, tolerance: Tolerance) -> bool:
        if error <= tolerance.usual:
            return True
        return error <= tolerance.ceiling and error <= tolerance.usual + ROUNDING_ALLOWANCE * self._int8_error

    @functools.cached_property
    def _int8_error(self) -> float:
        """What rounding Q and K to INT8 in the plainest way does to these rows."""
        errors = [_errors(sample, self._sample(sample.place, int8=True).expected) for sample in self.samples]
        error = torch.cat(errors).amax().item()
        return error if math.isfinite(error) else math.inf

    def _sample(self, place: tuple[int, slice, slice], int8: bool = False) -> Sample:
        with torch.no_grad(), torch.autocast("cuda" if self.call.query.is_cuda else "cpu", enabled=False):
            call, (batch, heads, _) = self.call, place
            group = call.query.shape[1] // call.key.shape[1]
            shared = batch, slice(heads.start // group, heads.stop // group)
            query, key, value = call.query[place].float(), call.key[shared], call.value[shared]
            if int8:
                query, key = _rounded_to_int8(query), _rounded_to_int8(key.float() - key.float().mean(1, keepdim=True))
            per_head = (*query.shape[:2], -1)
            query = query.reshape(len(key), -1, query.shape[2])  # The rows of a group share their keys.
            scores = _joined([query @ part.float().mT for part in _in_steps(key, 1)], 2)
            scores = scores.mul_(call.softmax_scale).view(per_head)
            judged = None
            if (bias := self._bias(place)) is not None:
                top = bias.amax(-1, keepdim=True)
                judged = top > SWAMPING_BIAS
                scores = scores.add_(bias).masked_fill_(bias < top - HIDING_GAP, -torch.inf)
            weights = scores.softmax(2)
            if judged is not None:
                weights.masked_fill_(~judged, 0)
            shares = _in_steps(weights.view(*query.shape[:2], -1), 2)
            products, lengths = [], []
            for share, part in zip(shares, _in_steps(value, 1), strict=True):
                part = part.float()
                if bias is not None:  # A weight of 0 would not cancel a masked key's NaN.
                    part = part.masked_fill((share == 0).all(1)[:, :, None], 0)
                products.append(share @ part)
                lengths.append(share * torch.linalg.vector_norm(part, dim=2).unsqueeze(1))
            expected = functools.reduce(torch.add, products).view(per_head)
            # Where the values cancel, the error is measured against the size that they would have with random signs.
            size = torch.maximum(_per_head(expected), _per_head(_joined(lengths, 2).view(per_head)))
            return Sample(place, expected, judged, size)

    def _bias(self, place: tuple[int, slice, slice]) -> Tensor | None:
        query, key, mask = self.call.query, self.call.key, self.call.mask
        bias = None
        if mask is not None:
            part = mask.expand(*query.shape[:3], key.shape[2])[place]
            bias = torch.where(part, 0.0, -torch.inf).float() if part.dtype == torch.bool else part.float()
        if self.call.causal:
            queries, keys = (torch.arange(tensor.shape[2], device=query.device) for tensor in (query, key))
            bias = torch.where(keys <= queries[place[2], None], 0.0 if bias is None else bias, -torch.inf).float()
        return bias


def _in_steps(tensor: Tensor, dim: int) -> tuple[Tensor, ...]:
    """This and `_joined` make no operation for a single part, since a short step feels each one."""
    return tensor.split(KEYS_PER_STEP, dim) if tensor.shape[dim] > KEYS_PER_STEP else (tensor,)


def _joined(parts: list[Tensor], dim: int) -> Tensor:
    return torch.cat(parts, dim) if len(parts) > 1 else parts[0]


def _per_head(tensor: Tensor) -> Tensor:
    return torch.linalg.vector_norm(tensor, dim=(1, 2))


def _errors(sample: Sample, rows: Tensor) -> Tensor:
    difference = rows - sample.expected
    if sample.judged is not None:
        difference = difference.masked_fill_(~sample.judged, 0)
    # fp16 rounds anything smaller to zero, so below it no error counts.
    floor = torch.finfo(torch.float16).tiny if rows.dtype == torch.float16 else torch.finfo(torch.float32).tiny
    return _per_head(difference) / sample.size.clamp_min(floor)


def _rounded_to_int8(tensor: Tensor) -> Tensor:
    step = tensor.abs().amax((1, 2), keepdim=True).clamp_min(torch.finfo(torch.float32).tiny) / 127
    return (tensor / step).round() * step
