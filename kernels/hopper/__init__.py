"""Hopper's own attention kernel, in Gluon: persistent and warp-specialised. Importing this loads no Triton.

A program stays on its multiprocessor and takes one job after another. A job is a block of queries for each of three
consumer warpgroups. A producer feeds all three the same tiles of K and V, and each goes at its own pace, so that one
consumer's softmax runs beside the others' products.

Gluon is experimental, so only a call that runs this kernel imports it. If that fails, the guard takes the next tile.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import torch

    from ...system.gpu import Gpu

CONSUMER_COUNT = 3
WIDEST_HEAD = 128
LEAST_SCALE = 2.0**-20  # Biases are divided by it.


def takes(
    kernel: str, tensors: tuple[torch.Tensor, ...], mask: torch.Tensor | None, causal: bool, scale: float, gpu: Gpu
) -> bool:
    """Whether this kernel can make this call. `tensors` are Q, K and V."""
    return (
        gpu.family == "hopper"
        and kernel in ("fa2", "sage")
        and not causal
        and abs(scale) >= LEAST_SCALE
        and (mask is None or mask.shape[2] == 1 or mask.stride(2) == 0)
        and all(each.itemsize == 2 and each.shape[3] <= WIDEST_HEAD and 0 not in each.stride() for each in tensors)
    )
