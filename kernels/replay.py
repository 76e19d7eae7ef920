"""Repeats a call's allocations and launches on new tensors, without the Python that planned them.

A model makes the same few calls at every step, and a small model's step is bound by Python and not by the GPU.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from triton.runtime import driver
from triton.tools.tensor_descriptor import TensorDescriptor

from .launch import on_device, specialization

MOST_RECORDINGS = 256

Tensors = tuple[torch.Tensor | None, ...]


class Step(NamedTuple):
    start: Callable[..., None]
    slots: tuple[tuple[int | None, TensorDescriptor | None], ...]  # per tensor argument: which one, and described how
    fixed: tuple[Any, ...]  # the other arguments


class Recording(NamedTuple):
    """Slots count the inputs, then the output, then the scratch buffers."""

    shape: torch.Size
    strides: tuple[int, ...]
    scratch_bytes: tuple[int, ...]
    steps: tuple[Step, ...]


_recordings: dict[tuple[Any, ...], Recording] = {}


def run(function: Callable[..., torch.Tensor], settings: tuple[Any, ...], inputs: Tensors) -> torch.Tensor:
    """`function(*settings, *inputs, launch)`, which may only allocate and launch, and returns the first input's dtype.

    It must hand kernels its inputs as they are, and its own tensors from their start.
    """
    first = inputs[0]
    assert first is not None
    device = first.get_device()
    layouts = [None if t is None else (t.shape, t.stride(), specialization(t, device)) for t in inputs]
    key = (function, device, *settings, *layouts)
    recording = _recordings.get(key)
    if recording is None:
        if len(_recordings) >= MOST_RECORDINGS:
            _recordings.clear()
        out, _recordings[key] = _record(function, settings, inputs)
        return out

    out = first.new_empty_strided(recording.shape, recording.strides)
    tensors: list[Any] = [*inputs, out]
    tensors += [first.new_empty(size, dtype=torch.uint8) for size in recording.scratch_bytes]
    stream = driver.active.get_current_stream(device)
    for start, slots, fixed in recording.steps:
        # Given a tensor and not its address, Triton asks the driver about it.
        arguments = [
            None if slot is None else tensors[slot].data_ptr() if layout is None else _rebased(layout, tensors[slot])
            for slot, layout in slots
        ]
        start(*arguments, *fixed, stream=stream)
    return out


def _rebased(descriptor: TensorDescriptor, base: torch.Tensor | None) -> TensorDescriptor:
    copy = object.__new__(TensorDescriptor)  # The constructor would check everything again.
    copy.__dict__.update(descriptor.__dict__, base=base)
    return copy


def _record(
    function: Callable[..., torch.Tensor], settings: tuple[Any, ...], inputs: Tensors
) -> tuple[torch.Tensor, Recording]:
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
        launches.append((started.binary[grid], arguments[: kernel.tensor_count], fixed))

    aliases = [None if tensor is None else tensor.detach() for tensor in inputs]  # Q may be K now, and not next time.
    out = function(*settings, *aliases, launch)
    input_slots = {id(tensor): slot for slot, tensor in enumerate(aliases)}
    own_slots = {out.data_ptr(): len(inputs)}
    scratch_bytes = []

    def find(argument: Any) -> tuple[int | None, TensorDescriptor | None]:
        if argument is None:
            return None, None
        if type(argument) is TensorDescriptor:
            return find(argument.base)[0], _rebased(argument, None)
        if id(argument) in input_slots:
            return input_slots[id(argument)], None
        if argument.data_ptr() not in own_slots:
            own_slots[argument.data_ptr()] = len(inputs) + len(own_slots)
            scratch_bytes.append(argument.untyped_storage().size())
        return own_slots[argument.data_ptr()], None

    steps = tuple(Step(start, tuple(map(find, tensors)), fixed) for start, tensors, fixed in launches)
    return out, Recording(out.shape, out.stride(), tuple(scratch_bytes), steps)
