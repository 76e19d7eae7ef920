"""Makes a workload's tensors. Only child processes do, and their parent starts seconds sooner without torch."""

from __future__ import annotations

from pathlib import Path

import torch

from ...attention_backends.call import Call
from ...attention_backends.pieces import corner
from . import captures
from .workload import DTYPES, Workload


def call_for(workload: Workload, device: torch.device) -> Call:
    """On the meta device it costs nothing, and is enough for compiling."""
    batch, heads, queries, keys = workload.batch, workload.heads, workload.queries, workload.keys
    if workload.capture:
        return corner(captures.read(Path(workload.capture), device), batch, heads, queries, keys)
    generator = None if device.type == "meta" else torch.Generator(device).manual_seed(0)

    def normal(tokens: int) -> torch.Tensor:
        size = (batch, tokens, heads, workload.head_size)  # ComfyUI's order in memory
        tensor = torch.empty(size, device=device, dtype=getattr(torch, DTYPES[workload.dtype]))
        return tensor.normal_(generator=generator).transpose(1, 2)

    mask = None
    if workload.key_padding:
        kept = max(1, round(keys * (1 - workload.key_padding)))
        mask = (torch.arange(keys, device=device) < kept).repeat(batch, 1, 1, 1)
    return Call(normal(queries), normal(keys), normal(keys), mask)
