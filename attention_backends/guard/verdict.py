"""The one judgement of an output: for the guard, the race, the benchmark, the tuner and the doctor."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ..backend import Tolerance
from ..call import Call
from ..calls import pieces
from ..calls.lse import scores_of
from ..calls.operands import compact
from .incident import OVERFLOW, WRONG
from .reference import ROWS, SWAMPING_BIAS, Reference

LARGEST_SCORE = 1e37
LSE_SHARE = 0.02  # of a row's log-sum-exp, which rounding the scores may cost beside the usual tolerance
MISSHAPEN = "returned a result of the wrong shape or dtype"


class Verdict(NamedTuple):
    cause: str = ""  # an incident's, if the output is at fault
    what: str = ""  # completes "<backend> ..."
    error: float | None = None  # the worst head's, if the output was compared
    mean_error: float | None = None
    bad_inputs: bool = False  # The output holds NaN or inf, and the backend is not to blame.


def judge(call: Call, out: object, tolerance: Tolerance | None, turn: int = 0) -> Verdict:
    """Waits for the GPU. With no tolerance, only the output's shape and finiteness count."""
    if not isinstance(out, Tensor) or out.shape != call.out_shape or (tolerance and not _is_due(out.dtype, call)):
        return Verdict(WRONG, MISSHAPEN)
    largest = peak(out)
    if not math.isfinite(largest):
        if call.dropout or inputs_are_bad(call):
            return Verdict(bad_inputs=True)
        return Verdict(OVERFLOW, "returned NaN or inf for finite inputs")
    if tolerance is None or not (reference := Reference(call, turn)).is_finite:
        return Verdict()
    errors = reference.errors(out)
    error, mean_error = errors.amax().item(), errors.mean().item()
    if reference.allows(error, tolerance):
        if call.lse is not None and not _is_right_lse(call.lse, call, tolerance):
            return Verdict(WRONG, "returned a wrong log-sum-exp", error, mean_error)
        return Verdict("", "", error, mean_error)
    how = f"wrong values, off by {error:.0%}" if error < 10 else "wrong values, far too large"
    return Verdict(WRONG, f"returned {how if largest else 'zeros'}", error, mean_error)


def _is_right_lse(lse: Tensor, call: Call, tolerance: Tolerance) -> bool:
    """By a few rows of the last head. Some kernels give it in bits, or for keys less their mean."""
    batches, heads, queries = lse.shape
    place = slice(batches - 1, batches), slice(heads - 1, heads), slice(max(queries - ROWS, 0), queries)
    with torch.no_grad():
        expected = scores_of(pieces.piece(call, place)).logsumexp(3)
        excess = (lse[place] - expected).abs() - LSE_SHARE * expected.abs()
        return excess.where(expected > SWAMPING_BIAS, 0).mean().item() <= tolerance.usual


def _is_due(dtype: torch.dtype, call: Call) -> bool:
    kind = "cuda" if call.query.is_cuda else "cpu"
    return dtype == call.query.dtype or (torch.is_autocast_enabled(kind) and dtype == torch.get_autocast_dtype(kind))


def peak(tensor: Tensor) -> float:
    """The largest magnitude, or NaN. Allocates nothing of the tensor's size."""
    tensor = tensor.detach()
    return torch.maximum(tensor.amax(), -tensor.amin()).item()


def inputs_are_bad(call: Call) -> bool:
    """Whether they hold NaN or inf, or numbers whose scores no float32 holds."""
    query, key, value = map(peak, call.tensors)
    largest_score = query * key * call.query.shape[3] * max(abs(call.softmax_scale), 1)
    if not largest_score < LARGEST_SCORE or not value * call.key.shape[2] < LARGEST_SCORE:
        return True
    return call.mask is not None and call.mask.is_floating_point() and not compact(call.mask).amax() < torch.inf
