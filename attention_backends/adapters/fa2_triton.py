"""Our FlashAttention-2 kernel."""

from dataclasses import replace

from ...kernels import MAX_HEAD_SIZE, MAX_WIDE_HEAD_SIZE, is_wide
from ..bundled import Bundled
from ..call import Call


class Fa2Triton(Bundled):
    name = "fa2_triton"
    description = "The pack's FlashAttention-2 kernel"
    kernel = "fa2"
    limits = replace(Bundled.limits, max_head_size=MAX_WIDE_HEAD_SIZE)

    def refusals(self, call: Call) -> list[str]:
        wide = is_wide(call.query.shape[3], call.value.shape[3])
        words = f"above head size {MAX_HEAD_SIZE} it takes no mask and has no causal attention"
        return super().refusals(call) + [words] * (wide and call.masking != "unmasked")


BACKEND = Fa2Triton()
