"""The emulator's own test piece: one product, whose right answer owes nothing to our kernels."""

import torch
import triton
import triton.language as tl

from .radeon import Radeon


@triton.jit
def product(a, b, out, M: tl.constexpr, N: tl.constexpr, K: tl.constexpr):
    rows, columns, depth = tl.program_id(0) * M + tl.arange(0, M), tl.arange(0, N), tl.arange(0, K)
    left = tl.load(a + rows[:, None] * K + depth[None, :])
    right = tl.load(b + depth[:, None] * N + columns[None, :])
    tl.store(out + rows[:, None] * N + columns[None, :], tl.dot(left, right, out_dtype=out.dtype.element_ty))


def matmul(arch, a, b, block_rows=32):
    """The product, and the launch's counts."""
    out = torch.empty(len(a), b.shape[1], dtype=torch.int32 if a.dtype == torch.int8 else torch.float32)
    radeon = Radeon(arch)
    constants = {"M": block_rows, "N": b.shape[1], "K": len(b)}
    radeon(product, (triton.cdiv(len(a), block_rows), 1, 1), (a, b, out), constants, {"num_warps": 4})
    return out, radeon.launches[0]
