"""A checkpoint's own choice of quantised or sparse attention, which newer ComfyUIs keep for each module."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

import comfy.ldm.modules.attention as comfy_attention

from ....attention_backends.backend import INT8
from ....attention_backends.names import AUTO_QUANTIZED, SPARSE_NAME
from ..forward_pass.calls import AttentionFunction, host_for
from ..forward_pass.evaluation import current
from ..forward_pass.swaps import Swap
from .override import LAYERED

CHECKPOINT = "checkpoint"  # stands in the counts for such calls
# auto_quantized times Kitchen's INT8 against the others. Sparse attention does less work, or else runs auto_quantized.
OUTDOING_INT8 = (AUTO_QUANTIZED, SPARSE_NAME)


def kept_from(backend: str, network: torch.nn.Module) -> Iterator[Swap]:
    """Shields from the always-on setting the choices that its backend is not known to beat."""
    choice_class = getattr(comfy_attention, "ComfyAttention", None)
    for module in network.modules() if choice_class else ():
        function = module.function if choice_class and isinstance(module, choice_class) else None
        if function and not (backend in OUTDOING_INT8 and host_for(function).precision == INT8):
            yield module, "function", _shielded(function)


@functools.lru_cache(maxsize=512)  # A compiled graph is keyed by it.
def _shielded(function: AttentionFunction) -> AttentionFunction:
    def preferred(*args: Any, **options: Any) -> Tensor:
        if is_compiling():
            return function(*args, **options, **{LAYERED: True})
        if (evaluation := current.evaluation) and evaluation.yields_to_packs:
            return evaluation.pass_on(CHECKPOINT, function, *args, **options)
        return function(*args, **options)

    return preferred
