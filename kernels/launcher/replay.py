"""Repeats a call's allocations and launches on new tensors, without the Python that planned them.

A model makes the same few calls at every step, and a small model's step is bound by Python and not by the GPU.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch

from ...system.runtimes.cuda import Box
from .device import Device, Function, on_index
from .dialect import TensorDescriptor

MOST_RECORDINGS = 256
SCRATCH_ALIGNMENT = 128  # bytes, a cache line

Tensors = tuple[torch.Tensor | None, ...]


class TensorArgument(NamedTuple):
    """Where a tensor argument lies. Slots hold the addresses of the inputs, the output and the scratch."""

    slot: int
    offset: int
    described: tuple[tuple[int, ...], tuple[int, ...], Box] | None = None  # a descriptor's shape, strides and box


class RecordedLaunch(NamedTuple):
    function: Function
    grid: tuple[int, int, int]
    places: tuple[TensorArgument, ...]
    scalars: tuple[Any, ...]


class Recording(NamedTuple):
    shape: torch.Size
    strides: tuple[int, ...]
    scratch_bytes: int
    sequence: tuple[RecordedLaunch, ...]


_recordings: dict[tuple[Any, ...], Recording] = {}


def repeat(settings: tuple[Any, ...], inputs: Tensors) -> torch.Tensor | None:
    """The result on the current device, or None if no call was recorded with these settings and layouts."""
    first = inputs[0]
    assert first is not None
    device = on_index(first.get_device())
    recording = _recordings.get(_key(settings, inputs, device))
    if recording is None:
        return None

    out = first.new_empty_strided(recording.shape, recording.strides)
    scratch = first.new_empty(recording.scratch_bytes, dtype=torch.uint8) if recording.scratch_bytes else None
    slots = [0 if tensor is None else tensor.data_ptr() for tensor in (*inputs, out, scratch)]
    stream = device.stream()
    for function, grid, places, scalars in recording.sequence:
        values: list[Any] = []
        for slot, offset, described in places:
            if described:
                values += device.described(slots[slot] + offset, *described)
            else:
                values.append(slots[slot] + offset)
        values += scalars
        function.start(grid, stream, values)
    return out


def record(function: Callable[..., torch.Tensor], settings: tuple[Any, ...], inputs: Tensors) -> torch.Tensor:
    """`function(*settings, *inputs, launch)`, which may only allocate and launch, and returns the first input's dtype.

    It must hand kernels its inputs as they are, and its own tensors from their start.
    """
    first = inputs[0]
    assert first is not None
    device = on_index(first.get_device())
    launches = []

    def launch(
        kernel: Any,
        grid: tuple[int, int, int],
        arguments: tuple[Any, ...],
        constants: Mapping[str, Any],
        options: Mapping[str, Any],
    ) -> None:
        started = device.launch(kernel, grid, arguments, constants, options)
        launches.append((started, grid, arguments[: kernel.tensor_count], arguments[kernel.tensor_count :]))

    aliases = [None if tensor is None else tensor.detach() for tensor in inputs]  # Q may be K now, and not next time.
    out = function(*settings, *aliases, launch)
    input_slots = {id(tensor): slot for slot, tensor in enumerate(aliases)}
    own_places = {out.data_ptr(): TensorArgument(len(inputs), 0)}
    scratch_bytes = 0

    def find(tensor: torch.Tensor) -> TensorArgument:
        nonlocal scratch_bytes
        if id(tensor) in input_slots:
            return TensorArgument(input_slots[id(tensor)], 0)
        if tensor.data_ptr() not in own_places:
            own_places[tensor.data_ptr()] = TensorArgument(len(inputs) + 1, scratch_bytes)
            scratch_bytes += -(-tensor.untyped_storage().size() // SCRATCH_ALIGNMENT) * SCRATCH_ALIGNMENT
        return own_places[tensor.data_ptr()]

    sequence = []
    for started, grid, tensors, scalars in launches:
        places, boxes = [], iter(started.boxes)
        for tensor in tensors:
            if type(tensor) is TensorDescriptor:
                described = tuple(tensor.shape), tuple(tensor.strides), next(boxes)
                places.append(find(tensor.base)._replace(described=described))
            elif tensor is not None:
                places.append(find(tensor))
        sequence.append(RecordedLaunch(started, grid, tuple(places), scalars))
    if len(_recordings) >= MOST_RECORDINGS:
        _recordings.clear()
    _recordings[_key(settings, inputs, device)] = Recording(out.shape, out.stride(), scratch_bytes, tuple(sequence))
    return out


def _key(settings: tuple[Any, ...], inputs: Tensors, device: Device) -> tuple[Any, ...]:
    return (settings, *[None if t is None else (t.shape, t.stride(), device.specialization(t)) for t in inputs])
