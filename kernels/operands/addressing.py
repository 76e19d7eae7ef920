"""Finding and loading rows of a B,H,N,D tensor in a kernel, by pointers or by a descriptor.

A head is held in one or two power-of-two parts, so that 80 channels cost 64 + 16 and not 128.
"""

from __future__ import annotations

from typing import NamedTuple

import torch

from ..launcher.dialect import TensorDescriptor, tl, triton


class Head(NamedTuple):
    start: tl.tensor
    row_stride: tl.tensor


@triton.jit
def locate_head(
    base: tl.tensor, stride_b: tl.tensor, stride_h: tl.tensor, stride_n: tl.tensor, batch: tl.tensor, head: tl.tensor
) -> Head:
    # Rows are 16-byte aligned. Rounding changes nothing, but lets the compiler see it and load vectors.
    ALIGN: tl.constexpr = 128 // base.dtype.element_ty.primitive_bitwidth
    offset = batch.to(tl.int64) * stride_b + head.to(tl.int64) * stride_h
    return Head(base + offset // ALIGN * ALIGN, stride_n // ALIGN * ALIGN)


@triton.jit
def block_pointers(
    head: Head,
    first_row: tl.tensor,
    ROWS: tl.constexpr,
    FIRST_CHANNEL: tl.constexpr,
    WIDTH: tl.constexpr,
    FLIP: tl.constexpr = False,
) -> tl.tensor:
    base, stride_n = head
    # Only the block's corner needs 64 bits, and it is one scalar.
    corner = base + first_row.to(tl.int64) * stride_n
    rows = tl.expand_dims(tl.arange(0, ROWS), 0 if FLIP else 1)
    return corner + (rows * stride_n + tl.expand_dims(FIRST_CHANNEL + tl.arange(0, WIDTH), 1 if FLIP else 0))


@triton.jit
def load_block(
    head: Head,
    first_row: tl.tensor,
    wanted_rows: tl.tensor,
    ROWS: tl.constexpr,
    FIRST_CHANNEL: tl.constexpr,
    WIDTH: tl.constexpr,
    SIZE: tl.constexpr,
    FLIP: tl.constexpr = False,
) -> tl.tensor:
    """[ROWS, WIDTH], with zeros past channel SIZE and in unwanted rows. `wanted_rows=None` wants all.

    FLIP gives [WIDTH, ROWS]. On a Radeon that takes fewer barriers and registers than `tl.trans` after the load.
    """
    pointers = block_pointers(head, first_row, ROWS, FIRST_CHANNEL, WIDTH, FLIP)
    in_head = tl.expand_dims(FIRST_CHANNEL + tl.arange(0, WIDTH) < SIZE, 1 if FLIP else 0)
    if wanted_rows is not None:
        block = tl.load(pointers, mask=tl.expand_dims(wanted_rows, 0 if FLIP else 1) & in_head, other=0.0)
    elif FIRST_CHANNEL + WIDTH > SIZE:
        block = tl.load(pointers, mask=in_head, other=0.0)
    else:
        block = tl.load(pointers)
    return block


@triton.jit
def load_parts(
    head: Head,
    first_row: tl.tensor,
    wanted_rows: tl.tensor,
    ROWS: tl.constexpr,
    SIZE: tl.constexpr,
    MAIN: tl.constexpr,
    TAIL: tl.constexpr,
    FLIP: tl.constexpr = False,
) -> tl.tuple:
    parts: tl.tuple = (load_block(head, first_row, wanted_rows, ROWS, 0, MAIN, SIZE, FLIP),)
    if TAIL:
        parts += (load_block(head, first_row, wanted_rows, ROWS, MAIN, TAIL, SIZE, FLIP),)
    return parts


@triton.jit
def live_keys(live: tl.tensor, keys: tl.tensor, key_count: tl.tensor) -> tl.tensor:
    """Which of `keys` exist and are seen by some query. `live` is one head's row of flags, or None."""
    wanted = keys < key_count
    if live is not None:
        wanted = tl.load(live + keys, mask=wanted, other=0) != 0
    return wanted


def split_head(size: int, smallest: int, in_parts: bool = True, halved: bool = False) -> tuple[int, int]:
    """The widths of a head's main and tail parts, each at least `smallest`. A tail of 0 is none."""
    whole = max(1 << (size - 1).bit_length(), smallest)
    main = whole // 2
    tail = max(1 << (size - main - 1).bit_length(), smallest)
    return (main, tail) if in_parts and (tail < main or (halved and tail == main)) else (whole, 0)


def describe(tensor: torch.Tensor, rows: int, columns: int) -> TensorDescriptor | None:
    strides = tensor.stride()
    return None if 0 in strides else TensorDescriptor(tensor, tensor.shape, strides, [1, 1, rows, columns])
