"""Our SageAttention kernel with both products in INT8."""

import torch

from ...system.gpu import detect
from ..backend import INT8
from ..bundled import Quantised


class SageTritonInt8(Quantised):
    name = "sage_triton_int8"
    description = "The pack's SageAttention kernel with both products in INT8, for RTX 30, 40 and 50"
    precision = INT8
    kernel = "sage_int8"

    def competes(self, device: torch.device) -> bool:
        # Hopper's own kernel is faster, and more exact.
        return super().competes(device) and detect(device).family != "hopper"


BACKEND = SageTritonInt8()
