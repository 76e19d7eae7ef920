"""Starts kernels, with less Python per launch than Triton's own dispatch."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
import triton
from triton.tools.tensor_descriptor import TensorDescriptor

from .cache_keys import settle

# launch(jit_function, grid, arguments, constants, options)
Launch = Callable[[Any, tuple[int, int, int], tuple[Any, ...], Mapping[str, Any], Mapping[str, Any]], Any]

INTERPRETING = bool(triton.knobs.runtime.interpret)
SCALAR_ANNOTATIONS = ("tl.int32", "tl.int64", "tl.float32")
COMMON_OPTIONS = {"enable_fp_fusion": True}  # The hot loop counts on FMAs, which Triton is to stop assuming.


class Started(NamedTuple):
    binary: Any  # Triton's CompiledKernel
    constants: tuple[Any, ...]  # what its launcher expects after the arguments


_compiled: dict[tuple[Any, ...], Started] = {}


def entry_point(function: Callable[..., None]) -> Any:
    """`triton.jit` for a kernel that takes tensors, then typed scalars, then constants.

    No scalar's value is compiled in, so a new length or stride never recompiles.
    """
    annotations = {name: kind for name, kind in function.__annotations__.items() if name != "return"}
    scalars = [name for name, kind in annotations.items() if kind in SCALAR_ANNOTATIONS]
    kernel = triton.jit(function, do_not_specialize=scalars)
    kernel.tensor_count = list(annotations).index(scalars[0])
    return kernel


@functools.cache
def _addresses_by_size(device: int) -> bool:
    # AMD's backend addresses tensors under 2 GB with 32 bits. It also serves ZLUDA, whose torch claims CUDA.
    return bool(triton.runtime.driver.active.get_current_target().backend == "hip")


def specialization(argument: Any, device: int) -> Any:
    """All that Triton compiles in about a tensor argument on the current device."""
    if argument is None:
        return None
    if type(argument) is TensorDescriptor:
        return argument.base.dtype
    small = _addresses_by_size(device) and argument.untyped_storage().size() < 2**31
    return argument.dtype, argument.data_ptr() % 16 == 0, small


def on_device(
    kernel: Any,
    grid: tuple[int, int, int],
    arguments: tuple[Any, ...],
    constants: Mapping[str, Any],
    options: Mapping[str, Any],
) -> Started | None:
    """Run `kernel` on the current device and stream."""
    if INTERPRETING:
        import numpy

        with numpy.errstate(all="ignore"):  # The kernels overflow on purpose, and look for it afterwards.
            kernel[grid](*arguments, **constants)
        return None
    device = torch.cuda.current_device()
    tensors = [specialization(argument, device) for argument in arguments[: kernel.tensor_count]]
    key = (kernel.fn, device, *tensors, *constants.values(), *options.items())
    if known := _compiled.get(key):
        known.binary[grid](*arguments, *known.constants)
        return known
    settle()
    binary = kernel[grid](*arguments, **constants, **options, **COMMON_OPTIONS)
    _compiled[key] = Started(binary, tuple(constants[name] for name in kernel.arg_names[len(arguments) :]))
    return _compiled[key]
