"""Judges an output by a float32 reference for a few of its rows."""

from __future__ import annotations

import functools
import math
from typing import NamedTuple

import torch
from torch import Tensor

from ..backend import FP8, FULL, INT8
from ..call import Call
from ..operands import compact

ROWS = 16
KEYS_PER_STEP = 8192  # Only this much of K or V is ever held in float32.
# Relative errors. Healthy kernels stay under 0.004 at full precision and under 0.06 quantised; zeros score 1.
TOLERANCE = {FULL: 0.05, INT8: 0.1, FP8: 0.15}
# Sharp or unbalanced scores cost any INT8 kernel more than that, and are allowed for up to this.
CEILING = {FULL: 0.05, INT8: 0.5, FP8: 0.5}
ROUNDING_ALLOWANCE = 2.0
HIDING_GAP = 60000.0  # as in the kernels: a bias this far below its row's largest hides the key
SWAMPING_BIAS = -1e3  # A row that is below this throughout loses its scores to rounding, differently in each kernel.
LARGEST_SCORE = 1e37


class Sample(NamedTuple):
    batch: int
    head: int
    rows: slice
    expected: Tensor
    judged: Tensor | None  # per row
    size: Tensor


class Reference:
    """The right output for some rows of up to `heads` heads. Each `turn` picks other rows and another first head."""

    def __init__(self, call: Call, turn: int = 0, heads: int = 3) -> None:
        self.call = call
        batches, head_count, queries, _ = call.query.shape
        planes = batches * head_count
        step = max(queries // ROWS, 1) | 1  # Odd, so that the rows fall in every place of a tile.
        turning = turn % planes, turn % step
        last = planes - 1, (queries - 1) % step  # ends on the last row, where ragged tiles and wrapped offsets show
        far = (turn + planes // 2) % planes, 0
        starts = dict.fromkeys((turning, last, far)[:heads])
        places = [(*divmod(plane, head_count), slice(start, None, step)) for plane, start in starts]
        with torch.no_grad(), torch.autocast("cuda" if call.query.is_cuda else "cpu", enabled=False):
            self.samples = [self._sample(*place) for place in places]

    @property
    def is_finite(self) -> bool:
        """Whether there is a right answer to compare with."""
        return math.isfinite(torch.stack([sample.size for sample in self.samples]).amax().item())

    def error_on_device(self, out: Tensor) -> Tensor:
        """The worst head's relative error, without waiting for the GPU."""
        rows = [out.detach()[sample.batch, sample.head, sample.rows] for sample in self.samples]
        return functools.reduce(torch.maximum, map(_error, self.samples, rows))

    def error(self, out: Tensor) -> float:
        return self.error_on_device(out).item()

    def allows(self, error: float, precision: str) -> bool:
        if error <= TOLERANCE[precision]:
            return True
        return error <= CEILING[precision] and error <= TOLERANCE[precision] + ROUNDING_ALLOWANCE * self._int8_error

    @functools.cached_property
    def _int8_error(self) -> float:
        """What rounding Q and K to INT8 in the plainest way does to these rows."""
        with torch.no_grad():
            rounded = [self._sample(*sample[:3], int8=True).expected for sample in self.samples]
        error = max(_error(sample, rows).item() for sample, rows in zip(self.samples, rounded, strict=True))
        return error if math.isfinite(error) else math.inf

    def _sample(self, batch: int, head: int, rows: slice, int8: bool = False) -> Sample:
        call = self.call
        key_head = head // (call.query.shape[1] // call.key.shape[1])
        query, key = call.query[batch, head, rows].float(), call.key[batch, key_head]
        if int8:
            query, key = _rounded_to_int8(query), _rounded_to_int8(key.float() - key.float().mean(0))
        scores = torch.cat([query @ part.float().T for part in key.split(KEYS_PER_STEP)], 1).mul_(call.softmax_scale)
        judged = None
        if (bias := self._bias(batch, head, rows)) is not None:
            top = bias.amax(1, keepdim=True)
            judged = top > SWAMPING_BIAS
            scores = scores.add_(bias).masked_fill_(bias < top - HIDING_GAP, -torch.inf)
        weights = scores.softmax(1)
        if judged is not None:
            weights.masked_fill_(~judged, 0)
        products, squares = [], []
        for share, part in zip(
            weights.split(KEYS_PER_STEP, 1), call.value[batch, key_head].split(KEYS_PER_STEP), strict=True
        ):
            value = part.float()
            if bias is not None:  # A weight of 0 would not cancel a masked key's NaN.
                value = value.masked_fill((share == 0).all(0)[:, None], 0)
            products.append(share @ value)
            squares.append(share * value.norm(dim=1))
        expected = functools.reduce(torch.add, products)
        # Where the values cancel, the error is measured against the size that they would have had with random signs.
        size = torch.maximum(expected.norm(), torch.cat(squares, 1).norm())
        return Sample(batch, head, rows, expected, judged, size)

    def _bias(self, batch: int, head: int, rows: slice) -> Tensor | None:
        query, key, _, mask, causal = self.call[:5]
        bias = None
        if mask is not None:
            part = mask.expand(*query.shape[:3], key.shape[2])[batch, head, rows]
            bias = torch.where(part, 0.0, -torch.inf).float() if part.dtype == torch.bool else part.float()
        if causal:
            queries, keys = (torch.arange(tensor.shape[2], device=query.device) for tensor in (query, key))
            bias = torch.where(keys <= queries[rows, None], 0.0 if bias is None else bias, -torch.inf).float()
        return bias


def _error(sample: Sample, rows: Tensor) -> Tensor:
    difference = rows - sample.expected
    if sample.judged is not None:
        difference = difference.masked_fill_(~sample.judged, 0)
    # fp16 rounds anything smaller to zero, so below it no error counts.
    floor = torch.finfo(torch.float16).tiny if rows.dtype == torch.float16 else torch.finfo(torch.float32).tiny
    return difference.norm() / sample.size.clamp_min(floor)


def _rounded_to_int8(tensor: Tensor) -> Tensor:
    step = tensor.abs().amax().clamp_min(torch.finfo(torch.float32).tiny) / 127
    return (tensor / step).round() * step


def peak(tensor: Tensor) -> float:
    """The largest magnitude, or NaN. Allocates nothing of the tensor's size."""
    tensor = tensor.detach()
    return torch.maximum(tensor.amax(), -tensor.amin()).item()


def inputs_are_bad(call: Call) -> bool:
    """Whether they hold NaN or inf, or numbers whose scores no float32 holds."""
    query, key, value = map(peak, call[:3])
    largest_score = query * key * call.query.shape[3] * max(abs(call.softmax_scale), 1)
    if not largest_score < LARGEST_SCORE or not value * call.key.shape[2] < LARGEST_SCORE:
        return True
    return call.mask is not None and call.mask.is_floating_point() and not compact(call.mask).amax() < torch.inf
