"""Stands in for Triton where kernels are declared and launched, but never compiled or interpreted."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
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


@dataclass(frozen=True)
class _Constexpr:
    value: Any

    def __bool__(self) -> bool:
        return bool(self.value)

    def __index__(self) -> int:
        return int(self.value)

    def __eq__(self, other: object) -> bool:
        return bool(self.value == _bare(other))


def _bare(operand: Any) -> Any:
    return operand.value if isinstance(operand, _Constexpr) else operand


def _lifted(operation: Callable[..., Any], order: int) -> Callable[..., _Constexpr]:
    return lambda *operands: _Constexpr(operation(*map(_bare, operands[::order])))


for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "neg", "lshift", "rshift", "lt", "le", "gt", "ge"):
    setattr(_Constexpr, f"__{_name}__", _lifted(getattr(operator, _name), 1))
    setattr(_Constexpr, f"__r{_name}__", _lifted(getattr(operator, _name), -1))


class _Language:
    constexpr = _Constexpr
    core = SimpleNamespace(extern=lambda fn: fn)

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
