"""PyTorch's plain matrix products: slow, but they run anywhere. The last resort."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend

from ...kernels.configs.tile import Tile
from ..backend import NO_LIMITS, Backend
from ..call import Call
from ..calls.lse import exact_lse
from ..calls.pieces import run_in_pieces
from .bases import torch_sdpa


class SdpaMath(Backend):
    name = "sdpa_math"
    description = "PyTorch's unfused attention, in pieces that fit in memory"
    limits = NO_LIMITS
    gives_lse = True

    def run(self, call: Call, tile: Tile | None, overflow: Tensor | None) -> Tensor:
        if call.lse is not None:
            call.lse.copy_(exact_lse(call))
            call = call._replace(lse=None)
        return run_in_pieces(_run_whole, call, torch_sdpa.MAX_SCORES, takes_masks=True)

    def lse_refusals(self, call: Call) -> list[str]:
        return []

    def competes(self, device: torch.device) -> bool:
        return False  # Where it is the fastest that PyTorch has, `sdpa` is the same thing.


def _run_whole(call: Call) -> Tensor:
    dtype = call.query.dtype
    # ComfyUI lets PyTorch do this in half precision, where a large bias or score is inf and nothing is left to try.
    query, key, value = (tensor.to(torch.promote_types(dtype, torch.float32)) for tensor in call.tensors)
    wide = torch_sdpa.prepared(call._replace(query=query, key=key, value=value), fused=False)
    return torch_sdpa.run_forced(SDPBackend.MATH, wide).to(dtype)


BACKEND = SdpaMath()
