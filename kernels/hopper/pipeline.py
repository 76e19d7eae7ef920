"""What passes from the producer to the consumers, through rings of slots in shared memory.

Each side counts its own turns. A turn decides the slot, and which phase of the slot's barriers to wait for.

A tile's addends are what a mask adds to its keys' scores, -inf for a hidden key. They arrive with its K, and need no
barriers of their own. They may be read after K's slot is released, and so have twice as many slots.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from ..masking.masks import kept_finite
from .dialect import gl, gluon, hopper, load_block
from .jobs import JobCoords
from .softmax import product_layout


class Ring(NamedTuple):
    slots: Any
    full: gl.shared_memory_descriptor  # a barrier per slot, which the producer's copy completes
    free: Any  # and one that all its readers arrive at


@gluon.jit
def allocate_blocks(descriptor: hopper.tma.tensor_descriptor, COUNT: gl.constexpr) -> gl.shared_memory_descriptor:
    ROWS: gl.constexpr = descriptor.block_shape[2]
    return gl.allocate_shared_memory(
        descriptor.dtype, [COUNT, 1, 1, ROWS, descriptor.block_shape[3]], descriptor.layout
    )


@gluon.jit
def allocate_barriers(COUNT: gl.constexpr, ARRIVALS: gl.constexpr) -> gl.shared_memory_descriptor:
    barriers = gl.allocate_shared_memory(gl.int64, [COUNT, 1], hopper.mbarrier.MBarrierLayout())
    for slot in gl.static_range(COUNT):
        hopper.mbarrier.init(barriers.index(slot), ARRIVALS)
    return barriers


@gluon.jit
def make_ring(descriptor: hopper.tma.tensor_descriptor, SLOTS: gl.constexpr, READERS: gl.constexpr) -> Ring:
    return Ring(allocate_blocks(descriptor, SLOTS), allocate_barriers(SLOTS, 1), allocate_barriers(SLOTS, READERS))


@gluon.jit
def at(slots: gl.shared_memory_descriptor, turn: gl.tensor) -> gl.shared_memory_descriptor:
    return slots.index((turn.to(gl.uint32) % slots.shape[0]).to(gl.int32))


@gluon.jit
def as_matrix(block: gl.shared_memory_descriptor) -> gl.shared_memory_descriptor:
    return block.reshape([block.shape[2], block.shape[3]])


@gluon.jit
def phase(ring: Ring, turn: gl.tensor) -> gl.tensor:
    return (turn.to(gl.uint32) // ring.slots.shape[0] & 1).to(gl.int32)


@gluon.jit
def await_free(ring: Ring, turn: gl.tensor) -> None:
    hopper.mbarrier.wait(at(ring.free, turn), phase(ring, turn) ^ 1)  # A new barrier passes for phase 1.


@gluon.jit
def fill(
    ring: Ring,
    turn: gl.tensor,
    descriptor: hopper.tma.tensor_descriptor,
    batch: gl.tensor,
    head: gl.tensor,
    row: gl.tensor,
) -> None:
    """Start the copy into a free slot."""
    hopper.mbarrier.expect(at(ring.full, turn), descriptor.block_type.nbytes)
    load_block(descriptor, [batch, head, row, 0], at(ring.full, turn), at(ring.slots, turn))


@gluon.jit
def await_full(ring: Ring, turn: gl.tensor, when: gl.tensor = True) -> None:
    hopper.mbarrier.wait(at(ring.full, turn), phase(ring, turn), when)


@gluon.jit
def contents(ring: Ring, turn: gl.tensor) -> gl.shared_memory_descriptor:
    return as_matrix(at(ring.slots, turn))


@gluon.jit
def release(ring: Ring, turn: gl.tensor, when: gl.tensor = True) -> None:
    hopper.mbarrier.arrive(at(ring.free, turn), pred=when)


class Operands(NamedTuple):
    """Descriptors of B,H,N,D tensors."""

    query: Any
    key: Any
    value: Any
    out: Any


class Shared(NamedTuple):
    q: Ring  # a slot per consumer
    k: Ring
    v: Ring
    addends: Any
    results: Any  # a block per consumer, on its way out


class Masking(NamedTuple):
    """Each is a pointer, and then its strides. Without a mask, the pointers are None."""

    mask: Any
    schedules: Any
    live: Any
    key_rows: Any  # A descriptor cannot leave out dead keys, so K and V are here again.
    value_rows: Any


@gluon.jit
def allocate_addends(BLOCK_N: gl.constexpr, STAGES: gl.constexpr) -> gl.shared_memory_descriptor:
    PLAIN: gl.constexpr = gl.SwizzledSharedLayout(vec=1, per_phase=1, max_phase=1, order=[0])
    return gl.allocate_shared_memory(gl.float32, [2 * STAGES, BLOCK_N], PLAIN)


@gluon.jit
def read_addends(
    mask: gl.tuple,
    coords: JobCoords,
    first_key: gl.tensor,
    key_count: gl.tensor,
    unit: gl.tensor,
    BLOCK_N: gl.constexpr,
) -> gl.tensor:
    """A tile's addends, from the mask or from none. Biases are multiplied by `unit`."""
    keys = first_key + gl.arange(0, BLOCK_N, gl.BlockedLayout([1], [32], [gl.num_warps()], [0]))
    seen = keys < key_count
    addends = 0.0
    if mask[0] is not None:
        entries = gl.load(mask[0] + coords.batch * mask[1] + coords.head * mask[2] + keys * mask[3], seen, 0)
        if entries.dtype.is_int():
            seen &= entries != 0
        else:
            seen &= entries != float("-inf")
            addends = kept_finite(kept_finite(entries.to(gl.float32)) * unit)
    return gl.where(seen, addends, float("-inf"))


@gluon.jit
def load_addends(slot: gl.shared_memory_descriptor) -> gl.tensor:
    """[1, keys], for a consumer."""
    KEYS: gl.constexpr = slot.shape[0]
    return slot.load(gl.SliceLayout(0, product_layout(KEYS)))[None, :]
