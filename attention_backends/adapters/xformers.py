"""The installed xformers, which picks among its own kernels."""

from __future__ import annotations

import torch
from torch import Tensor

from ...kernels.configs.tile import Tile
from ..call import Call
from ..calls.operands import aligned
from ..outside import OutsideModule, load, on_device_of
from .bases import turned_off

# Those that it picks among on NVIDIA, and the one on AMD. Each is a forward kernel and a backward one.
OPERATORS = (
    "MemoryEfficientAttentionFlashAttentionOp",
    "MemoryEfficientAttentionCutlassOp",
    "MemoryEfficientAttentionCkOp",
)


class Xformers(OutsideModule):
    """It takes no mask here: its kernel for masks is PyTorch's, which `sdpa_efficient` runs."""

    name = "xformers"
    description = "The installed xformers package"
    distribution = "xformers"
    package = "xformers.ops"
    function = "memory_efficient_attention"
    gives_lse = True

    def is_turned_off(self) -> bool:
        return self.distribution in turned_off.packages()

    def why_only_by_name(self, device: torch.device) -> str | None:
        return "ComfyUI was started with --disable-xformers" if self.is_turned_off() else None

    def why_unavailable(self, device: torch.device) -> str | None:
        # From 0.0.36 on, it has no extension: its attention is the mslk package's, and is missing without that.
        if self.build() and hasattr(self.module, "fmha") and not hasattr(self.module, self.function):
            return "this xformers takes its attention from the mslk package; install the mslk for this torch"
        if reason := super().why_unavailable(device):
            return reason
        is_its_own = getattr(self.module, self.function).__module__.startswith("xformers")
        if is_its_own and not getattr(load("xformers"), "_has_cpp_library", True):  # It would refuse every call.
            return "its extension does not load; install the xformers that was built for this torch and its CUDA"
        return None

    def refusals(self, call: Call) -> list[str]:
        if call.key.shape[1] != call.query.shape[1]:
            return ["it takes no grouped heads"]
        if reasons := super().refusals(call):
            return reasons
        # One row each, since `run` mends the layout, and the answer hangs on the GPU, the dtype and the head size.
        row = call.query.new_empty(1, 1, 1, call.query.shape[3])
        inputs = self.module.fmha.Inputs(row, row, row, scale=call.scale)
        if any(getattr(self.module, name)[0].supports(inputs) for name in OPERATORS):
            return []
        return ["it has no kernel for this GPU, dtype and head size"]

    def run(self, call: Call, tile: Tile | None, overflow: Tensor | None) -> Tensor:
        query, key, value = (aligned(tensor).transpose(1, 2) for tensor in call.tensors)  # It takes B, N, H, D.
        bias = self.module.LowerTriangularMask() if call.causal else None
        with on_device_of(query):
            if call.lse is None:
                out = self.module.memory_efficient_attention(query, key, value, attn_bias=bias, scale=call.scale)
            else:
                out, lse = self.module.memory_efficient_attention_forward_requires_grad(
                    query, key, value, attn_bias=bias, scale=call.scale
                )
                call.lse.copy_(lse[:, :, : query.shape[1]])  # One of its kernels pads the rows.
        return out.transpose(1, 2)


BACKEND = Xformers()
