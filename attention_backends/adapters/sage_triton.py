"""Our SageAttention kernel."""

from ..backend import INT8
from .bases.bundled import Quantised


class SageTriton(Quantised):
    name = "sage_triton"
    description = "The pack's SageAttention kernel, with INT8 Q·K"
    precision = INT8
    kernel = "sage"


BACKEND = SageTriton()
