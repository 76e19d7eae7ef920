"""Our SageAttention kernel with both products in INT8."""

import torch

from ...system.gpu import detect
from ..backend import INT8
from ..call import Call
from ..names import SAGE_NAME
from .bases.bundled import Quantised


class SageTritonInt8(Quantised):
    name = "sage_triton_int8"
    description = "The pack's SageAttention kernel with both products in INT8"
    precision = INT8
    kernel = "sage_int8"

    def hands_over(self, call: Call) -> tuple[str, str] | None:
        device = call.query.device
        if call.mask is not None and detect(device).family == "rdna4" and not self.why_unavailable(device):
            return SAGE_NAME, "keeps V in 16 bits for masked calls"  # With a mask, this kernel spills registers there.
        return super().hands_over(call)

    def competes(self, device: torch.device) -> bool:
        # Hopper's own kernel is faster, and more exact.
        return super().competes(device) and detect(device).family != "hopper"


BACKEND = SageTritonInt8()
