"""What FlashAttention 3 and 4 share."""

from __future__ import annotations

from torch import Tensor

from ....kernels.configs.tile import Tile
from ...call import Call
from ...calls.operands import ALIGNMENT, aligned
from ...outside import OutsideModule, on_device_of


class LaterFlash(OutsideModule):
    function = "flash_attn_func"
    gives_lse = True
    lse_keyword: str  # the argument that asks for it

    def refusals(self, call: Call) -> list[str]:
        ragged = [f"it takes head sizes that are multiples of {ALIGNMENT}"] if call.query.shape[3] % ALIGNMENT else []
        return super().refusals(call) + ragged

    def run(self, call: Call, tile: Tile | None, overflow: Tensor | None) -> Tensor:
        query, key, value = (aligned(tensor).transpose(1, 2) for tensor in call.tensors)  # They take B, N, H, D.
        with on_device_of(query):
            out = self.module.flash_attn_func(query, key, value, softmax_scale=call.scale, causal=call.causal)
        return (out[0] if isinstance(out, tuple) else out).transpose(1, 2)  # Some releases add the log-sum-exp.

    def run_with_lse(self, call: Call, tile: Tile | None, overflow: Tensor | None) -> tuple[Tensor, Tensor]:
        query, key, value = (aligned(tensor).transpose(1, 2) for tensor in call.tensors)
        with on_device_of(query):
            out, lse, *_ = self.module.flash_attn_func(
                query, key, value, softmax_scale=call.scale, causal=call.causal, **{self.lse_keyword: True}
            )
        return out.transpose(1, 2), lse
