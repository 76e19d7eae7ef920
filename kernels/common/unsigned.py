"""An INT8 product whose first operand is unsigned, which NVIDIA's matrix units take and Triton's `dot` cannot ask for.

Every product in this file is retyped by `launcher/unsigned_ptx.py`.
"""

from __future__ import annotations

from ..launcher.dialect import tl, triton
from ..launcher.unsigned_ptx import MARK
from ..operands.narrow import INTERPRETED

PACK_BYTES = tl.constexpr(
    "{ .reg .b32 a, b; cvt.rn.f16x2.f32 a, $2, $1; cvt.rn.f16x2.f32 b, $4, $3; " + MARK + "prmt.b32 $0, a, b, 0x6420; }"
)


@triton.jit
def unsigned_bytes(weights: tl.tensor) -> tl.tensor:
    """Weights of up to 255 · 2^-24, in units of 2^-24. They are subnormal in fp16, whose bits then count those."""
    if INTERPRETED:
        packed = weights.to(tl.float16).to(tl.int16, bitcast=True).to(tl.int8)
    else:  # If this were pure, Triton would see the joins before it, and load V without ldmatrix.
        packed = tl.inline_asm_elementwise(PACK_BYTES, "=r,f,f,f,f", [weights], tl.int8, False, 4)
    return packed


@triton.jit
def unsigned_dot(packed: tl.tensor, signed: tl.tensor, start: tl.tensor) -> tl.tensor:
    if INTERPRETED:
        sums = tl.dot(packed.to(tl.uint8, bitcast=True).to(tl.float32), signed.to(tl.float32)).to(tl.int32) + start
    else:
        sums = tl.dot(packed, signed, start, out_dtype=tl.int32)
    return sums
