"""PyTorch's own choice of kernel."""

from __future__ import annotations

import torch
from torch import Tensor

from ...kernels.tile import Tile
from .. import torch_sdpa
from ..backend import NO_LIMITS, Backend
from ..call import Call
from ..pieces import run_in_pieces


class Sdpa(Backend):
    name = "sdpa"
    description = "PyTorch's scaled_dot_product_attention, with its own choice of kernel"
    limits = NO_LIMITS

    def run(self, call: Call, tile: Tile | None, overflow: Tensor | None) -> Tensor:
        call = torch_sdpa.prepared(call)
        if call.grouped and torch_sdpa.needs_too_many_scores(call):
            call = torch_sdpa.ungrouped(call)  # The fused kernel that takes masks takes no groups.
        if torch_sdpa.needs_too_many_scores(call):
            return run_in_pieces(torch_sdpa.run_prepared, call, torch_sdpa.MAX_SCORES, takes_masks=True)
        return torch_sdpa.run_prepared(call)

    def competes(self, device: torch.device) -> bool:
        return True


BACKEND = Sdpa()
