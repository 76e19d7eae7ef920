"""Clear errors for calls that no backend could run, before any launch."""

from __future__ import annotations

import torch

from ...system.errors import UserError
from ..backend import FLOAT_DTYPES
from ..call import Call


def check_call(call: Call) -> None:
    (query, key, value), mask = call.tensors, call.mask
    shapes = f"query {list(query.shape)}, key {list(key.shape)} and value {list(value.shape)}"
    if not query.dtype == key.dtype == value.dtype or query.dtype not in FLOAT_DTYPES:
        raise UserError(
            f"query, key and value must share one floating-point dtype, and are {query.dtype}, {key.dtype} and "
            f"{value.dtype}. Convert them with .to()."
        )
    if len(devices := {str(tensor.device) for tensor in (query, key, value, mask) if tensor is not None}) > 1:
        raise UserError(f"The tensors are on {' and '.join(sorted(devices))}. Move them all to one device.")
    if query.shape[3] != key.shape[3]:
        raise UserError(f"query and key must have one head size, their last dimension. As B, H, N, D: {shapes}.")
    if key.shape[2] != value.shape[2]:
        raise UserError(f"key and value must have the same number of tokens. As B, H, N, D: {shapes}.")
    if not query.shape[0] == key.shape[0] == value.shape[0]:
        raise UserError(f"The batch sizes differ. As B, H, N, D: {shapes}.")
    if key.shape[1] != value.shape[1] or query.shape[1] % max(key.shape[1], 1):
        raise UserError(f"The query's heads must be a multiple of the key's and the value's. As B, H, N, D: {shapes}.")
    if mask is None:
        return
    if mask.dtype != torch.bool and mask.dtype not in FLOAT_DTYPES:
        raise UserError(f"The mask is {mask.dtype}. Give a boolean one (True keeps a key) or an additive float one.")
    scores = [*query.shape[:3], key.shape[2]]
    if mask.ndim != 4 or any(size not in (1, full) for size, full in zip(mask.shape, scores, strict=True)):
        raise UserError(f"A mask of shape {list(mask.shape)} does not broadcast to the scores, which are {scores}.")
