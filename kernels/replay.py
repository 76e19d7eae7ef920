"""Repeats a call's allocations and launches on new tensors, without the Python that planned them.

A model makes the same few calls at every step, and a small model's step is bound by Python and not by the GPU.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from triton.runtime import driver
from triton.tools.tensor_descriptor import TensorDescriptor

from .launch import on_device, specialization

MOST_RECORDINGS = 256
SCRATCH_ALIGNMENT = 128  # bytes, a cache line
NO_HOOKS = (None, None, None)  # Triton's launch metadata, and its profiler's two hooks

Tensors = tuple[torch.Tensor | None, ...]


class Step(NamedTuple):
    start: Callable[..., None]  # Triton's launcher, with the grid
    handles: tuple[Any, ...]  # what it takes between the stream and the kernel's arguments
    pick: Callable[[list[Any]], tuple[Any, ...]]  # the tensor arguments, from the slots
    fixed: tuple[Any, ...]  # the other arguments


class Recording(NamedTuple):
    """Slots hold the addresses of the inputs and of the output, then None, then the extras."""

    shape: torch.Size
    strides: tuple[int, ...]
    scratch_bytes: int
    extras: tuple[int | tuple[int, TensorDescriptor], ...]  # an offset into the scratch, or a slot and its layout
    steps: tuple[Step, ...]


class _Address(int):
    """All that Triton's launcher asks of a descriptor's tensor."""

    data_ptr = int.__int__


_recordings: dict[tuple[Any, ...], Recording] = {}


def repeat(settings: tuple[Any, ...], inputs: Tensors) -> torch.Tensor | None:
    """The result on the current device, or None if no call was recorded with these settings and layouts."""
    first = inputs[0]
    assert first is not None
    device = first.get_device()
    recording = _recordings.get(_key(settings, inputs, device))
    if recording is None:
        return None

    out = first.new_empty_strided(recording.shape, recording.strides)
    slots: list[Any] = [None if tensor is None else tensor.data_ptr() for tensor in (*inputs, out, None)]
    scratch = first.new_empty(recording.scratch_bytes, dtype=torch.uint8) if recording.scratch_bytes else out
    scratch_address = scratch.data_ptr()
    for extra in recording.extras:
        if isinstance(extra, int):
            slots.append(scratch_address + extra)
        else:
            slots.append(_rebased(extra[1], _Address(slots[extra[0]])))
    stream = driver.active.get_current_stream(device)
    for start, handles, pick, fixed in recording.steps:
        start(stream, *handles, *pick(slots), *fixed)  # Given a tensor and not its address, Triton asks the driver.
    return out


def record(function: Callable[..., torch.Tensor], settings: tuple[Any, ...], inputs: Tensors) -> torch.Tensor:
    """`function(*settings, *inputs, launch)`, which may only allocate and launch, and returns the first input's dtype.

    It must hand kernels its inputs as they are, and its own tensors from their start.
    """
    launches = []

    def launch(
        kernel: Any,
        grid: tuple[int, int, int],
        arguments: tuple[Any, ...],
        constants: Mapping[str, Any],
        options: Mapping[str, Any],
    ) -> None:
        started = on_device(kernel, grid, arguments, constants, options)
        assert started is not None
        fixed = (*arguments[kernel.tensor_count :], *started.constants)
        launches.append((started.binary, grid, arguments[: kernel.tensor_count], fixed))

    aliases = [None if tensor is None else tensor.detach() for tensor in inputs]  # Q may be K now, and not next time.
    out = function(*settings, *aliases, launch)
    input_slots = {id(tensor): slot for slot, tensor in enumerate(aliases)}
    own_slots = {out.data_ptr(): len(inputs)}
    empty_slot = len(inputs) + 1
    extras: list[Any] = []
    scratch_bytes = 0

    def find(argument: Any) -> int:
        nonlocal scratch_bytes
        if argument is None:
            return empty_slot
        if type(argument) is TensorDescriptor:
            extras.append((find(argument.base), _rebased(argument, None)))
            return empty_slot + len(extras)
        if id(argument) in input_slots:
            return input_slots[id(argument)]
        if argument.data_ptr() not in own_slots:
            extras.append(scratch_bytes)
            own_slots[argument.data_ptr()] = empty_slot + len(extras)
            scratch_bytes += -(-argument.untyped_storage().size() // SCRATCH_ALIGNMENT) * SCRATCH_ALIGNMENT
        return own_slots[argument.data_ptr()]

    steps = tuple(
        Step(
            functools.partial(binary.run, *grid),
            (binary.function, binary.packed_metadata, *NO_HOOKS),
            operator.itemgetter(*map(find, tensors)),
            fixed,
        )
        for binary, grid, tensors, fixed in launches
    )
    if len(_recordings) >= MOST_RECORDINGS:
        _recordings.clear()
    key = _key(settings, inputs, out.get_device())
    _recordings[key] = Recording(out.shape, out.stride(), scratch_bytes, tuple(extras), steps)
    return out


def _key(settings: tuple[Any, ...], inputs: Tensors, device: int) -> tuple[Any, ...]:
    layouts = [None if t is None else (t.shape, t.stride(), specialization(t, device)) for t in inputs]
    return (device, settings, *layouts)


def _rebased(descriptor: TensorDescriptor, base: _Address | None) -> TensorDescriptor:
    copy = object.__new__(TensorDescriptor)  # The constructor would check everything again.
    copy.__dict__.update(descriptor.__dict__, base=base)
    return copy
