"""Rings of slots in shared memory, which the loader fills and the teams take from.

Each side counts its own turns. A turn decides the slot, and which phase of the slot's barriers to wait for.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from .dialect import gl, gluon, hopper, load_block


class Ring(NamedTuple):
    slots: Any
    full: gl.shared_memory_descriptor  # a barrier per slot, which the loader's copy completes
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
