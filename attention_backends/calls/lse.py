"""Each row's log-sum-exp by plain matrix products, for the last resort and for the guard."""

from __future__ import annotations

import torch
from torch import Tensor

from ..call import Call
from . import pieces
from .operands import with_causal_mask

MAX_SCORES = 1 << 26  # held at once, in float32


def exact_lse(call: Call) -> Tensor:
    lse = call.query.new_full(call.query.shape[:3], -torch.inf, dtype=torch.float32)
    if not call.pairs:
        return lse
    if not call.query.shape[3]:  # Every score is 0, at any scale.
        call = call._replace(scale=1.0)
    for place in pieces.places(call, MAX_SCORES):
        lse[place] = scores_of(pieces.piece(call, place)).logsumexp(3)
    return lse


def scores_of(call: Call) -> Tensor:
    """With the mask added, and -inf for hidden keys."""
    mask = with_causal_mask(call).mask if call.causal else call.mask
    dtype = torch.promote_types(call.query.dtype, torch.float32)
    with torch.autocast("cuda" if call.query.is_cuda else "cpu", enabled=False):
        groups = call.query.to(dtype).unflatten(1, (call.key.shape[1], -1))
        scores = (groups @ call.key.to(dtype).mT[:, :, None]).flatten(1, 2) * call.softmax_scale
    if mask is None:
        return scores
    if mask.dtype == torch.bool:
        return scores.masked_fill(~mask, -torch.inf)
    return (scores + mask).masked_fill(mask.isneginf(), -torch.inf)
