"""Sparse attention. Importing this loads no Triton.

Queries, and apart from them keys, are grouped into blocks of similar rows (`grouping`, `packing`). Each block of
queries attends exactly to the key blocks that matter most to it (`selection`), and to the others through their means
(`attention`). How many are exact is chosen per head (`calibration`), and raised where a sample of the result's rows is
too far off (`measuring`).
"""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

from .. import SPARSE_BLOCK

if TYPE_CHECKING:
    import torch

BLOCK = SPARSE_BLOCK
MAX_HEAD_SIZE = 128
MAX_TOKENS = 32_768 * BLOCK  # One program ranks all the key blocks.
Spans = tuple[tuple[int, int], ...]  # of tokens, each from its first to just past its last


class Pattern(NamedTuple):
    """What a call found, which serves for similar inputs too."""

    query_order: torch.Tensor  # [batches, heads, queries]
    key_order: torch.Tensor
    kept: torch.Tensor  # [batches, turns of queries, heads]: key blocks per query block

    def to(self, device: torch.device) -> Pattern:
        """Without waiting for the copies."""
        return Pattern(*(tensor.to(device, non_blocking=True) for tensor in self))
