"""PyTorch's own choice of kernel."""

from __future__ import annotations

import torch
from torch import Tensor

from ...kernels.configs.tile import Tile
from ..backend import NO_LIMITS, Backend
from ..call import Call
from ..calls.pieces import run_in_pieces
from . import sdpa_efficient, sdpa_flash, sdpa_math
from .bases import torch_sdpa


class Sdpa(Backend):
    name = "sdpa"
    description = "PyTorch's scaled_dot_product_attention, with its own choice of kernel"
    limits = NO_LIMITS
    gives_lse = True

    def run(self, call: Call, tile: Tile | None, overflow: Tensor | None) -> Tensor:
        if call.lse is not None:
            return _kernel_with_lse(call).run(call, tile, overflow)
        call = torch_sdpa.prepared(call)
        if call.grouped and torch_sdpa.needs_too_many_scores(call):
            call = torch_sdpa.ungrouped(call)  # The fused kernel that takes masks takes no groups.
        if torch_sdpa.needs_too_many_scores(call):
            return run_in_pieces(torch_sdpa.run_prepared, call, torch_sdpa.MAX_SCORES, takes_masks=True)
        return torch_sdpa.run_prepared(call)

    def lse_refusals(self, call: Call) -> list[str]:
        return []

    def competes(self, device: torch.device) -> bool:
        return True


def _kernel_with_lse(call: Call) -> Backend:
    """SDPA keeps the log-sum-exp to itself, so its kernels are asked in its usual order."""
    for kernel in (sdpa_flash.BACKEND, sdpa_efficient.BACKEND):
        if not (kernel.why_unavailable(call.query.device) or kernel.lse_refusals(call) or kernel.refusals(call)):
            return kernel
    return sdpa_math.BACKEND


BACKEND = Sdpa()
