"""Our FlashAttention-2 kernel."""

from ..bundled import Bundled


class Fa2Triton(Bundled):
    name = "fa2_triton"
    description = "The pack's FlashAttention-2 kernel"
    kernel = "fa2"


BACKEND = Fa2Triton()
