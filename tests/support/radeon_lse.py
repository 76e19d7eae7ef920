"""The log-sum-exp from an emulated Radeon. Call it through the `compiling` fixture."""

import torch

from attention_pack.kernels.forward import forward
from attention_pack.system.gpu import named

from .radeon import Radeon


def log_sum_exp(arch, kernel, tile, q, k, v):
    lse = torch.full(q.shape[:3], torch.nan)
    forward(kernel, q, k, v, None, False, q.shape[3] ** -0.5, tile, named(arch), launch=Radeon(arch), lse=lse)
    return lse
