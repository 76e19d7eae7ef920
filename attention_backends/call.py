"""One attention call, as every backend receives it."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

DTYPE_NAMES = {torch.float16: "fp16", torch.bfloat16: "bf16", torch.float32: "fp32", torch.float64: "fp64"}


class Call(NamedTuple):
    """B, H, N, D views of one dtype and batch size. K and V may have fewer heads; a mask has four dimensions.

    Read it by name: a release may add fields.
    """

    query: Tensor
    key: Tensor
    value: Tensor
    mask: Tensor | None = None
    causal: bool = False
    scale: float | None = None
    host: Any = None  # the caller's own attention, as a Backend to fall back to
    extras: Mapping[str, Any] | None = None  # for the host's function
    dropout: float = 0.0
    lse: Tensor | None = None  # for the backend to fill with each row's log-sum-exp: contiguous float32 B, H, N

    def with_lse(self) -> Call:
        """The same call, with a tensor of its own for the log-sum-exp."""
        return self._replace(lse=self.query.new_empty(self.query.shape[:3], dtype=torch.float32))

    @property
    def tensors(self) -> tuple[Tensor, Tensor, Tensor]:
        return self.query, self.key, self.value

    @property
    def out_shape(self) -> tuple[int, ...]:
        return (*self.query.shape[:3], self.value.shape[3])

    @property
    def softmax_scale(self) -> float:
        return self.query.shape[3] ** -0.5 if self.scale is None else self.scale

    @property
    def pairs(self) -> int:
        """How many scores there are."""
        return math.prod(self.query.shape[:3]) * self.key.shape[2]

    @property
    def grouped(self) -> bool:
        return self.query.shape[1] != self.key.shape[1]

    @property
    def needs_gradients(self) -> bool:
        if not torch.is_grad_enabled():
            return False
        of_mask = self.mask is not None and self.mask.requires_grad
        return self.query.requires_grad or self.key.requires_grad or self.value.requires_grad or of_mask

    @property
    def wants_lse(self) -> bool:
        return self.lse is not None

    @property
    def masking(self) -> str:
        if self.mask is None:
            return "causal" if self.causal else "unmasked"
        return "key mask" if self.mask.shape[2] == 1 and not self.causal else "full mask"

    @property
    def kind(self) -> str:
        """What picks a kernel's variant, in words. It holds no length, so that kinds are few."""
        sizes = dict.fromkeys((self.query.shape[3], self.value.shape[3]))
        parts = [dtype_name(self.query.dtype), f"head size {'/'.join(map(str, sizes))}", self.masking]
        return ", ".join(parts + ["grouped heads"] * self.grouped + ["log-sum-exp"] * self.wants_lse)


def dtype_name(dtype: torch.dtype) -> str:
    return DTYPE_NAMES.get(dtype) or str(dtype).removeprefix("torch.")
