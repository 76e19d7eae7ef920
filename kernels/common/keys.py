"""One head's keys and values, and how a kernel loads a tile of them."""

from __future__ import annotations

from typing import Any, NamedTuple

from ..launcher.dialect import tl, triton
from ..operands.addressing import Head, load_block, load_parts


class Keys(NamedTuple):
    """Where one head's keys and values are."""

    k_head: Head
    v_head: Head
    scales: Any  # K's KeyScales or PerKeyScales; None unless K is INT8
    k_descriptor: tl.tensor = None  # None, or a faster way to whole tiles, by `batch` and `head`
    v_descriptor: tl.tensor = None
    batch: tl.tensor = None
    head: tl.tensor = None
    value_scales: Any = None  # V's KeyScales, in bits, where each tile is summed apart


@triton.jit
def load_keys(head: Head, tile: tl.tensor, wanted: tl.tensor, SPEC: tl.constexpr) -> tl.tuple:
    """A tile of K, transposed."""
    return load_parts(head, tile * SPEC.block_n, wanted, SPEC.block_n, SPEC.k_size, SPEC.k_main, SPEC.k_tail, True)


@triton.jit
def load_values(head: Head, tile: tl.tensor, wanted: tl.tensor, SPEC: tl.constexpr) -> tl.tuple:
    KEYS: tl.constexpr = SPEC.block_n
    first_key = tile * KEYS
    if SPEC.v_tiled:  # stored transposed, with dead keys already zero
        columns = Head(head.start + first_key.to(tl.int64) * SPEC.v_size, KEYS)
        top = tl.zeros([], tl.int32)
        in_head = tl.arange(0, SPEC.v_main) < SPEC.v_size
        v: tl.tuple = (load_block(columns, top, in_head, SPEC.v_main, 0, KEYS, KEYS, FLIP=True),)
        if SPEC.v_tail:
            in_tail = SPEC.v_main + tl.arange(0, SPEC.v_tail) < SPEC.v_size
            v += (load_block(columns, top + SPEC.v_main, in_tail, SPEC.v_tail, 0, KEYS, KEYS, FLIP=True),)
    else:
        v = load_parts(head, first_key, wanted, KEYS, SPEC.v_size, SPEC.v_main, SPEC.v_tail)
    return v


@triton.jit
def skip_keys(head: Head, tiles: tl.tensor, SPEC: tl.constexpr) -> Head:
    return Head(head.start + tiles * SPEC.block_n * head.row_stride, head.row_stride)


@triton.jit
def skip_values(head: Head, tiles: tl.tensor, SPEC: tl.constexpr) -> Head:
    per_key = SPEC.v_size if SPEC.v_tiled else head.row_stride
    return Head(head.start + tiles * SPEC.block_n * per_key, head.row_stride)


@triton.jit
def load_clear_keys(keys: Keys, tile: tl.tensor, SPEC: tl.constexpr) -> tl.tuple:
    if keys.k_descriptor is None:
        k = load_keys(keys.k_head, tile, None, SPEC)
    else:
        block = keys.k_descriptor.load([keys.batch, keys.head, tile * SPEC.block_n, 0])
        k = (block.reshape(SPEC.block_n, SPEC.k_main).T,)
    return k


@triton.jit
def load_clear_values(keys: Keys, tile: tl.tensor, SPEC: tl.constexpr) -> tl.tuple:
    if keys.v_descriptor is None:
        v = load_values(keys.v_head, tile, None, SPEC)
    elif SPEC.v_tiled:
        block = keys.v_descriptor.load([keys.batch, keys.head, tile * SPEC.v_size, 0])
        v = (block.reshape(SPEC.v_main, SPEC.block_n).T,)
    else:
        block = keys.v_descriptor.load([keys.batch, keys.head, tile * SPEC.block_n, 0])
        v = (block.reshape(SPEC.block_n, SPEC.v_main),)
    return v
