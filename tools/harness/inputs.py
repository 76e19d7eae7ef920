"""Makes a workload's tensors. Only child processes do, and their parent starts seconds sooner without torch."""

from __future__ import annotations

from pathlib import Path

import torch

from ...attention_backends.call import Call
from . import captures
from .workload import DTYPES, Workload

PEAK_WIDTH = 32  # tokens
PROMPT_SHARE = 9  # One token in so many is of a prompt, as in Flux at 1024².


def call_for(workload: Workload, device: torch.device) -> Call:
    """On the meta device it costs nothing, and is enough for compiling."""
    batch, heads, queries, keys = workload.batch, workload.heads, workload.queries, workload.keys
    if workload.capture:
        return captures.read(Path(workload.capture), device, (batch, heads, queries, keys))
    generator = None if device.type == "meta" else torch.Generator(device).manual_seed(0)

    def normal(tokens: int) -> torch.Tensor:
        size = (batch, tokens, heads, workload.head_size)  # ComfyUI's order in memory
        tensor = torch.empty(size, device=device, dtype=getattr(torch, DTYPES[workload.dtype]))
        return tensor.normal_(generator=generator).transpose(1, 2)

    query, key, value = normal(queries), normal(keys), normal(keys)
    if workload.peak:
        _add_peak(query, key, workload.peak, generator)
    if workload.far:
        key.copy_(key[:, :, torch.randperm(keys, generator=generator, device=device)])
    return Call(query, key, value, _mask(workload, query, generator))


def _mask(workload: Workload, query: torch.Tensor, generator: torch.Generator | None) -> torch.Tensor | None:
    queries, keys, device = workload.queries, workload.keys, query.device
    if workload.key_padding:
        kept = max(1, round(keys * (1 - workload.key_padding)))
        return (torch.arange(keys, device=device) < kept).repeat(workload.batch, 1, 1, 1)
    if workload.mask.endswith("bias"):
        return query.new_empty(1, 1, queries if workload.mask == "pairbias" else 1, keys).normal_(generator=generator)
    if not workload.mask:
        return None
    (query_side, query_in_image), (key_side, key_in_image) = _regions(queries, device), _regions(keys, device)
    seen = ((query_side[:, None] == key_side) | (query_in_image[:, None] & key_in_image))[None, None]
    return seen if workload.mask == "regions" else query.new_zeros(seen.shape).masked_fill_(~seen, -torch.inf)


def _regions(count: int, device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
    """Two prompts, then an image in two halves: each token's side, and whether it is of the image."""
    tokens, prompts = torch.arange(count, device=device), count // PROMPT_SHARE
    in_image = tokens >= prompts
    return torch.where(in_image, 2 * tokens >= count + prompts, 2 * tokens >= prompts), in_image


def _add_peak(query: torch.Tensor, key: torch.Tensor, nats: int, generator: torch.Generator | None) -> None:
    """Both get the same direction per token, which turns slowly from one token to the next."""
    tokens, size = max(query.shape[2], key.shape[2]), query.shape[3]
    knots = torch.empty(1, size, tokens // PEAK_WIDTH + 2, device=query.device).normal_(generator=generator)
    smooth = torch.nn.functional.interpolate(knots, tokens, mode="linear")[0].T
    directions = torch.nn.functional.normalize(smooth, dim=1) * (nats * size**0.5) ** 0.5
    query += directions[: query.shape[2]]
    key += directions[: key.shape[2]]
