"""Runs a kernel on the CPU under Triton's interpreter, which is mended for the length of the launch."""

from __future__ import annotations

import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any
from unittest import mock

_one_at_a_time = threading.Lock()  # The interpreter patches `triton.language` and keeps its place in globals.


def interpret(kernel: Any, grid: Sequence[int], arguments: Sequence[Any], constants: Mapping[str, Any]) -> None:
    import numpy
    from triton.runtime import interpreter

    builder = interpreter.interpreter_builder
    with (
        _one_at_a_time,
        mock.patch.object(interpreter, "_patch_lang", _mended(interpreter._patch_lang, interpreter.tl.tensor)),
        mock.patch.object(builder, "binary_op", _with_boolean_comparisons(builder.binary_op, interpreter.tl.int1)),
        numpy.errstate(all="ignore"),  # The kernels overflow on purpose, and look for it afterwards.
    ):
        kernel[grid](*arguments, **constants)


def _with_boolean_comparisons(binary_op: Callable[..., Any], int1: Any) -> Callable[..., Any]:
    """Triton gives a comparison its operands' type, and from 3.9 on then refuses a mask made from that of a scalar."""

    def typed(*operands: Any) -> Any:
        result = binary_op(*operands)
        if result.data.dtype == bool:
            result.dtype = int1
        return result

    return typed


def _mended(patch_language: Callable[[Any], Any], tensor: type) -> Callable[[Any], Any]:
    """Triton patches its language anew at each call of a helper, in nearly half its time. Once per module will do."""
    scopes: dict[int, Any] = {}

    def patch_once(function: Any) -> Any:
        module = id(function.__globals__)
        if module not in scopes:
            scopes[module] = patch_language(function)
            # Triton 3.6 calls int() on an array of one element, which NumPy 2.4 refuses.
            scopes[module].set_attr(tensor, "__index__", lambda scalar: int(scalar.handle.data.item()))
        return scopes[module]

    return patch_once
