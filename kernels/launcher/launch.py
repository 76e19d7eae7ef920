"""How a kernel is declared, and how it is started."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch

from .device import Function, on_index
from .dialect import INTERPRETING, triton
from .interpreter import interpret

# launch(jit_function, grid, arguments, constants, options)
Launch = Callable[[Any, tuple[int, int, int], tuple[Any, ...], Mapping[str, Any], Mapping[str, Any]], Any]

SCALAR_FORMATS = {"tl.int32": "i", "tl.int64": "q", "tl.float32": "f"}  # struct's code for each annotation


def entry_point(function: Callable[..., None], jit: Callable[..., Any] = triton.jit) -> Any:
    """`triton.jit` for a kernel that takes tensors, then typed scalars, then constants.

    No scalar's value is compiled in, so a new length or stride never recompiles.
    """
    annotations = {name: kind for name, kind in function.__annotations__.items() if name != "return"}
    scalars = {name: SCALAR_FORMATS[kind] for name, kind in annotations.items() if kind in SCALAR_FORMATS}
    kernel = jit(function, do_not_specialize=list(scalars))
    kernel.tensor_count = sum(kind not in (*SCALAR_FORMATS, "tl.constexpr") for kind in annotations.values())
    kernel.scalar_formats = tuple(scalars.values())
    return kernel


def on_device(
    kernel: Any,
    grid: tuple[int, int, int],
    arguments: tuple[Any, ...],
    constants: Mapping[str, Any],
    options: Mapping[str, Any],
) -> Function | None:
    """Run `kernel` on torch's current device and stream."""
    if INTERPRETING:
        interpret(kernel, grid, arguments, constants)
        return None
    return on_index(torch.cuda.current_device()).launch(kernel, grid, arguments, constants, options)
