"""The attention function that ComfyUI would have used, as a backend."""

from __future__ import annotations

from collections.abc import Callable

from torch import Tensor

from ...kernels.configs.tile import Tile
from ..adapters.bases import torch_sdpa
from ..backend import FULL, INT8, NO_LIMITS, Backend
from ..call import Call
from ..guard import incidents
from ..names import HOST

HIDES_ITS_FAILURES = "attention_flash"  # It logs a warning for each, and runs SDPA.


class Host(Backend):
    """Plans are keyed by this object, so keep one per function."""

    name = HOST
    description = "ComfyUI's own attention"
    limits = NO_LIMITS
    trusted = True

    def __init__(
        self, function_name: str, function: Callable[[Call], Tensor], quantized: bool = False, uses_sdpa: bool = False
    ) -> None:
        self.function_name = function_name
        self.function = function
        self.precision = INT8 if quantized else FULL
        self.uses_sdpa = uses_sdpa

    def refusals(self, call: Call) -> list[str]:
        if call.causal or call.dropout:
            return ["it has neither causal attention nor dropout"]
        if self.function_name == HIDES_ITS_FAILURES:
            return ["it hides its failures, and runs only what flash_attn and sdpa run"]
        if self.uses_sdpa and incidents.against("sdpa", None, call):
            return ["it runs sdpa, which was set aside"]
        if self.uses_sdpa and torch_sdpa.needs_too_many_scores(call):
            return ["it would hold all the scores in memory at once"]
        return []

    def run(self, call: Call, tile: Tile | None, overflow: Tensor | None) -> Tensor:
        return self.function(call)

    def build(self) -> str:
        return self.function_name
