"""A pack with a sampler of its own, which calls PyTorch's attention as wrappers of video models do."""

import torch
from torch.nn.functional import scaled_dot_product_attention as sdpa


def denoise(x: torch.Tensor, steps: int = 2) -> torch.Tensor:
    """Two calls a step: one through PyTorch's module, and one through a name that was imported."""
    for _ in range(steps):
        x = x - torch.nn.functional.scaled_dot_product_attention(x, x.flip(2), x) / 2
        x = x - sdpa(x, x[:, :, :7], x[:, :, :7]) / 2
    return x
