"""Runs new kernels on the card before they are stored."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ....kernels.composable.code_objects import CodeObject, from_json, to_json
from ....system.child import ChildError, Worker
from ..wheel_check import TOLERANCE

CHECK_SECONDS = 300
TORCH_DTYPES = {"fp16": "float16", "bf16": "bfloat16"}
LSE_TOLERANCE = 0.01


class WrongKernel(Exception):
    """Its attention is wrong, or it ended the process."""


def check_results(kernels: Sequence[CodeObject], device: str) -> float:
    """The largest relative error against float32 attention, from a child process."""
    with Worker() as worker:
        try:
            function = "tools.flash_build.kernels.check:compare_with_reference"
            return float(worker.call(function, CHECK_SECONDS, kernels=to_json(kernels), device=device))
        except ChildError as error:
            raise WrongKernel(str(error).splitlines()[0].removeprefix("WrongKernel: ")) from None


def compare_with_reference(kernels: list[dict[str, Any]], device: str) -> float:
    """The child's side. Each kernel gets two batches, grouped heads, and ragged ends where it takes them."""
    import torch

    from ....kernels.composable.forward import forward

    if device != "cpu":
        torch.cuda.set_device(device)
    generator, worst = torch.Generator().manual_seed(0), 0.0
    for kernel in from_json(kernels).kernels:
        dtype, size = TORCH_DTYPES[kernel.dtype], kernel.head_size
        queries = kernel.block_m + (13 if kernel.query_multiple == 1 else kernel.query_multiple)
        keys = 149 if kernel.key_multiple == 1 else 2 * kernel.key_multiple
        q, k, v = (
            torch.randn(2, count, heads, size, generator=generator).to(getattr(torch, dtype)).transpose(1, 2)
            for count, heads in ((queries, 2), (keys, 1), (keys, 1))
        )
        scores = q.float() @ k.float().mT * size**-0.5
        expected = scores.softmax(-1) @ v.float()
        out, lse = forward([kernel], q.to(device), k.to(device), v.to(device), size**-0.5)
        error = ((out.float().cpu() - expected).norm() / expected.norm()).item()
        lse_error = (lse.cpu() - scores.logsumexp(-1)).abs().max().item()
        if not (error <= TOLERANCE[dtype] and lse_error <= LSE_TOLERANCE):
            raise WrongKernel(
                f"{kernel.variant} has a relative error of {error:.2g}, and {lse_error:.2g} in its log-sum-exp"
            )
        worst = max(worst, error)
    return worst
