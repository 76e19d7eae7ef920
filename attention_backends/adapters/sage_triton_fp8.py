"""Our SageAttention kernel with FP8 P·V."""

from ..backend import FP8
from .bases.bundled import Quantised


class SageTritonFp8(Quantised):
    name = "sage_triton_fp8"
    description = "The pack's SageAttention kernel, with INT8 Q·K and FP8 P·V"
    precision = FP8
    kernel = "sage_fp8"


BACKEND = SageTritonFp8()
