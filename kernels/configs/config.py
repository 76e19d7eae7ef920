"""A GPU family's config: a ladder of tiles per kernel and head size."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass

from .. import MAX_HEAD_SIZE, MAX_WIDE_HEAD_SIZE, SPARSE_BLOCK
from .tile import Tile

DENSE_KERNELS = ("fa2", "sage", "sage_fp8", "sage_int8")
SPARSE = "sparse"
KERNELS = (*DENSE_KERNELS, SPARSE)  # A user's config borrows the shipped rows of any that it leaves out.
# Configs of the second family were written for cards of the first, while those counted among it.
EARLIER_FAMILIES = {"rtx50": "blackwell"}


class NoTiles(Exception):
    """This family has no config for the kernel or head size. The message says why."""


@dataclass(frozen=True)
class Row:
    """The tiles for head sizes up to `max_head_size`, best first; or none, and why."""

    max_head_size: int
    tiles: tuple[Tile, ...] = ()
    max_keys: int | None = None
    unsupported: str = ""

    @property
    def reach(self) -> tuple[int, float]:
        return self.max_head_size, self.max_keys or math.inf


@dataclass(frozen=True)
class Config:
    family: str
    evidence: str  # how these tiles are known to be good
    kernels: Mapping[str, tuple[Row, ...]]

    def ladder(self, kernel: str, head_size: int, keys: int | None = None) -> tuple[Tile, ...]:
        return self.row(kernel, head_size, keys).tiles

    def row(self, kernel: str, head_size: int, keys: int | None = None) -> Row:
        """The narrowest row that covers the call. Without `keys`, the row for any length."""
        length = math.inf if keys is None else keys
        rows = [
            row for row in self.kernels.get(kernel, ()) if head_size <= row.max_head_size and length <= row.reach[1]
        ]
        if not rows:
            raise NoTiles(f"the {self.family} config has no {kernel} tiles for head size {head_size}")
        row = min(rows, key=lambda row: row.reach)
        if row.unsupported:
            raise NoTiles(row.unsupported)
        return row


def fits_sparse(tile: Tile) -> bool:
    return tile.block_m == SPARSE_BLOCK and tile.block_n <= SPARSE_BLOCK


def widest_head(kernel: str) -> int:
    return MAX_WIDE_HEAD_SIZE if kernel == "fa2" else MAX_HEAD_SIZE
