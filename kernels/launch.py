"""Starts kernels, with less Python per launch than Triton's own dispatch."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch
import triton
from triton.tools.tensor_descriptor import TensorDescriptor

# launch(jit_function, grid, arguments, constants, options)
Launch = Callable[[Any, tuple[int, int, int], tuple[Any, ...], Mapping[str, Any], Mapping[str, Any]], None]

INTERPRETING = bool(triton.knobs.runtime.interpret)
SCALAR_ANNOTATIONS = ("tl.int32", "tl.int64", "tl.float32")

_compiled: dict[tuple[Any, ...], tuple[Any, tuple[Any, ...]]] = {}


def entry_point(function: Callable[..., None]) -> Any:
    """`triton.jit` for a kernel that takes tensors, then typed scalars, then constants.

    No scalar's value is compiled in, so a new length or stride never recompiles.
    """
    annotations = {name: kind for name, kind in function.__annotations__.items() if name != "return"}
    scalars = [name for name, kind in annotations.items() if kind in SCALAR_ANNOTATIONS]
    kernel = triton.jit(function, do_not_specialize=scalars)
    kernel.tensor_count = list(annotations).index(scalars[0])
    return kernel


def _specialization(argument: Any, by_size: bool) -> Any:
    """All that Triton compiles in about a tensor argument."""
    if argument is None:
        return None
    if type(argument) is TensorDescriptor:
        return argument.base.dtype
    return argument.dtype, argument.data_ptr() % 16 == 0, by_size and argument.untyped_storage().size() < 2**31


def _by_size() -> bool:
    # AMD's backend addresses tensors under 2 GB with 32 bits. It also serves ZLUDA, whose torch claims CUDA.
    return bool(triton.runtime.driver.active.get_current_target().backend == "hip")


_sized_devices: dict[int, bool] = {}


def on_device(
    kernel: Any,
    grid: tuple[int, int, int],
    arguments: tuple[Any, ...],
    constants: Mapping[str, Any],
    options: Mapping[str, Any],
) -> None:
    """Run `kernel` on the current device and stream."""
    if INTERPRETING:
        kernel[grid](*arguments, **constants)
        return
    device = torch.cuda.current_device()
    if (by_size := _sized_devices.get(device)) is None:
        by_size = _sized_devices[device] = _by_size()
    tensors = [_specialization(argument, by_size) for argument in arguments[: kernel.tensor_count]]
    key = (kernel.fn, device, *tensors, *constants.values(), *options.items())
    if known := _compiled.get(key):
        binary, constant_values = known
        binary[grid](*arguments, *constant_values)
        return
    binary = kernel[grid](*arguments, **constants, **options)
    _compiled[key] = binary, tuple(constants[name] for name in kernel.arg_names[len(arguments) :])
