"""Puts a transformers model on a backend, through AttentionInterface."""

from __future__ import annotations

import functools
import itertools
from typing import Any

from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from ..system.errors import UserError
from .guarded_model import guard_passes
from .route import Redirected, Route

NAME_PREFIX = "attention_pack_sdpa_"
_numbers = itertools.count(1)


def set_backend(
    model: PreTrainedModel,
    backend: str = "auto",
    *,
    strict: bool = False,
    max_error: float | None = None,
    density: float | None = None,
) -> None:
    """`model.set_attn_implementation("sdpa")` undoes it."""
    route = Route(backend, strict, max_error, density).checked()
    kind = type(model).__name__
    if not isinstance(model, PreTrainedModel):
        raise UserError(f"A {kind} is not a transformers model. Of a pipeline, pass its `model`.")
    if not model._supports_sdpa:
        raise UserError(
            f"{kind}'s attention is more than SDPA can express, so no backend can run it. Leave it as it is."
        )
    name = _registered(route)
    model.set_attn_implementation(name)
    if model.config._attn_implementation != name:
        raise UserError(f"This transformers cannot change {kind}'s attention. A later one may.")
    for part in model.modules():  # `generate` calls an encoder by itself.
        if isinstance(part, PreTrainedModel):
            guard_passes(part, _is_on_a_backend)


def _is_on_a_backend(model: Any) -> bool:
    return str(model.config._attn_implementation).startswith(NAME_PREFIX)


@functools.cache
def _registered(route: Route) -> str:
    # transformers reads meaning into names: "sdpa" gets SDPA's checks, and "flash" would get other masks.
    name = f"{NAME_PREFIX}{next(_numbers)}"

    def forward(*args: Any, **kwargs: Any) -> Any:
        with Redirected(route):  # Their function knows when a call is causal, and about position biases.
            return sdpa_attention_forward(*args, **kwargs)

    AttentionInterface.register(name, forward)
    AttentionMaskInterface.register(name, sdpa_mask)  # Without this, the model would make no mask at all.
    return name
