"""Puts a transformers model on a backend, through AttentionInterface."""

from __future__ import annotations

import functools
import itertools
from typing import Any

from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from ..system.errors import UserError
from .route import Redirected, Route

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


@functools.cache
def _registered(route: Route) -> str:
    # transformers reads meaning into names: "sdpa" gets SDPA's checks, and "flash" would get other masks.
    name = f"attention_pack_sdpa_{next(_numbers)}"

    def forward(*args: Any, **kwargs: Any) -> Any:
        with Redirected(route):  # Their function knows when a call is causal, and about position biases.
            return sdpa_attention_forward(*args, **kwargs)

    AttentionInterface.register(name, forward)
    AttentionMaskInterface.register(name, sdpa_mask)  # Without this, the model would make no mask at all.
    return name
