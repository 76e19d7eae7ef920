"""Stands in for Triton where kernels are declared and launched, but never compiled or interpreted."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any


class JITFunction:
    def __init__(self, fn: Callable[..., Any], **options: Any) -> None:
        self.fn = fn


def jit(fn: Callable[..., Any] | None = None, **options: Any) -> Any:
    return JITFunction(fn) if fn else functools.partial(JITFunction, **options)


def constexpr_function(fn: Callable[..., Any]) -> Callable[..., Any]:
    return fn


def cdiv(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


def next_power_of_2(number: int) -> int:
    return 1 << (number - 1).bit_length() if number else 0


@dataclass
class TensorDescriptor:
    base: Any
    shape: Sequence[int]
    strides: Sequence[int]
    block_shape: Sequence[int]


class _Language:
    @dataclass(frozen=True)
    class constexpr:
        value: Any

        def __bool__(self) -> bool:
            return bool(self.value)

        def __index__(self) -> int:
            return int(self.value)

    @dataclass(frozen=True)
    class dtype:
        name: str

        def codegen_name(self) -> str:
            return self.name

    def __getattr__(self, name: str) -> dtype:
        if name.startswith(("float", "bfloat", "int", "uint")):
            return self.dtype(name)
        raise AttributeError(f"tl.{name} can only be used inside a kernel")


language = _Language()
