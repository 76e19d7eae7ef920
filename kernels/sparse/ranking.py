"""Finds the highest of some ratings without sorting them."""

from __future__ import annotations

from ..launcher.dialect import tl, triton

# Ratings are the bits of positive floats, which order as integers do. Their lowest bits tell equal ones apart.
HIGHEST = tl.constexpr(0x7E000000)
NEEDED = tl.constexpr(0x7E800000)  # a key block that some row cannot do without
ALWAYS = tl.constexpr(0x7F000000)  # a key block that stays exact


@triton.jit
def rating_of(size: tl.tensor) -> tl.tensor:
    return tl.minimum(size.to(tl.int32, bitcast=True) & 0x7FFFFFFF, HIGHEST)


@triton.jit
def least_of_the_best(ratings: tl.tensor, count: tl.tensor, total: tl.tensor) -> tl.tensor:
    """A cutoff that exactly `count` of `total` distinct ratings reach, found bit by bit."""
    cutoff = 0
    reaching = total
    bit = 1 << 30
    while (reaching > count) & (bit > 0):
        found = tl.sum((ratings >= cutoff | bit).to(tl.int32), 0)
        cutoff = tl.where(found >= count, cutoff | bit, cutoff)
        reaching = tl.where(found >= count, found, reaching)
        bit >>= 1
    return cutoff


@triton.jit
def keep_best(ratings: tl.tensor, count: tl.tensor, key_blocks: tl.tensor) -> tl.tuple:
    """A query block's cutoff, and how many key blocks reach it. Needed ones come on top of `count`."""
    count = tl.minimum(count + tl.sum(((ratings >= NEEDED) & (ratings < ALWAYS)).to(tl.int32), 0), key_blocks)
    return least_of_the_best(ratings, count, key_blocks), count


def index_mask_for(width: int) -> int:
    """The lowest bits of the ratings in a row of this width."""
    return (1 << (width - 1).bit_length()) - 1


def lanes_for(key_blocks: int) -> tuple[dict[str, int], dict[str, int]]:
    """The constants and options of a kernel that holds one row of a table."""
    lanes = max(1 << (key_blocks - 1).bit_length(), 512)
    return {"WIDTH": lanes}, {"num_warps": min(max(lanes // 1024, 1), 16)}
