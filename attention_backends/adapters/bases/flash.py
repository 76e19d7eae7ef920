"""What the FlashAttention packages share."""

from __future__ import annotations

from torch import Tensor

from ....kernels.configs.tile import Tile
from ...call import Call
from ...calls.operands import ALIGNMENT, aligned
from ...outside import Outside, OutsideModule, on_device_of


class Flash(Outside):
    function = "flash_attn_func"
    gives_lse = True
    lse_keyword = "return_attn_probs"  # the argument that asks for it

    def run(self, call: Call, tile: Tile | None, overflow: Tensor | None) -> Tensor:
        query, key, value = (aligned(tensor).transpose(1, 2) for tensor in call.tensors)  # They take B, N, H, D.
        options = {self.lse_keyword: True} if call.wants_lse else {}
        with on_device_of(query):
            out = self.module.flash_attn_func(
                query, key, value, softmax_scale=call.scale, causal=call.causal, **options
            )
        if call.lse is not None:
            call.lse.copy_(out[1])
        return (out[0] if isinstance(out, tuple) else out).transpose(1, 2)  # Some releases return a pair unasked.


class LaterFlash(Flash, OutsideModule):
    """FlashAttention 3 and 4."""

    def refusals(self, call: Call) -> list[str]:
        ragged = [f"it takes head sizes that are multiples of {ALIGNMENT}"] if call.query.shape[3] % ALIGNMENT else []
        return super().refusals(call) + ragged
