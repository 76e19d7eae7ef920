"""Attention under torch.compile: one opaque op, which hands its call to a receiver when the graph runs."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..call import Call

# A graph holds only constants, so it names its receiver. `name` and `flags` mean what that receiver takes them to.
RECEIVERS: dict[str, Callable[[Call, str, list[bool]], Tensor]] = {}


@functools.cache
def registered() -> Callable[..., Tensor]:
    """Ask before tracing. Registering takes a tenth of a second, which ComfyUI's start is spared."""
    return _register("attention", _attend, _output_like)


@functools.cache
def registered_with_lse() -> Callable[..., tuple[Tensor, Tensor]]:
    """The same op, which also returns each row's log-sum-exp."""
    return _register("attention_with_lse", _attend_with_lse, _outputs_like)


def _register(name: str, function: Callable[..., Any], fake: Callable[..., Any]) -> Callable[..., Any]:
    # A clone and a wheel can both be loaded, and a second op of one name would replace the first.
    namespace = re.sub(r"\W", "_", f"pack_{__name__}", flags=re.ASCII)
    # A replayed CUDA graph would run no Python, and so neither the receiver nor the guard.
    tags: dict[str, Any] = {"tags": [torch.Tag.cudagraph_unsafe]} if torch.__version__ >= "2.8" else {}
    op = torch.library.custom_op(f"{namespace}::{name}", function, mutates_args=(), **tags)
    op.register_fake(fake)
    return op


def _attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    causal: bool,
    scale: float | None,
    receiver: str,
    name: str,
    flags: list[bool],
) -> Tensor:
    """Returns contiguous B, N, H, D, whichever backend ran."""
    return RECEIVERS[receiver](Call(query, key, value, mask, causal, scale), name, flags).transpose(1, 2).contiguous()


def _attend_with_lse(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    causal: bool,
    scale: float | None,
    receiver: str,
    name: str,
    flags: list[bool],
) -> tuple[Tensor, Tensor]:
    lse = query.new_empty(query.shape[:3], dtype=torch.float32)
    out = RECEIVERS[receiver](Call(query, key, value, mask, causal, scale, lse=lse), name, flags)
    return out.transpose(1, 2).contiguous(), lse


def _outputs_like(query: Tensor, key: Tensor, value: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return _output_like(query, key, value), query.new_empty(query.shape[:3], dtype=torch.float32)


def _output_like(query: Tensor, key: Tensor, value: Tensor, *_: Any) -> Tensor:
    return query.new_empty(query.shape[0], query.shape[2], query.shape[1], value.shape[3])
