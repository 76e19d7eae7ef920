"""All that decides what Triton compiles for a launch, as JSON, and the launch made up again from that."""

from __future__ import annotations

import importlib
import importlib.util
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ...system.gpu import Gpu
from .dialect import TensorDescriptor, tl, triton

PACKAGE = __name__.rsplit(".", 3)[0]  # ComfyUI names it after its folder.
ALIGNMENT = 16
SMALL_STORAGE = 2**31 - 1  # AMD's backend addresses tensors up to this size with 32 bits.


def describe(
    kernel: Any, arguments: Sequence[Any], constants: Mapping[str, Any], options: Mapping[str, Any], gpu: Gpu
) -> dict[str, Any]:
    return {
        "arch": gpu.arch,
        "kernel": _locate(kernel.fn),
        "tensors": [_describe_tensor(tensor) for tensor in arguments[: kernel.tensor_count]],
        "constants": {name: encode(value) for name, value in constants.items()},
        "options": dict(options),
    }


def make_up(request: Mapping[str, Any]) -> tuple[Any, tuple[Any, ...], dict[str, Any]]:
    """The kernel, and arguments and constants that Triton cannot tell from those that were described."""
    kernel = _find(*request["kernel"])
    arguments = (*map(_make_up_tensor, request["tensors"]), *[0] * len(kernel.scalar_formats))
    return kernel, arguments, {name: decode(value) for name, value in request["constants"].items()}


@dataclass(frozen=True)
class _Dtype:
    name: str
    itemsize: int

    def __str__(self) -> str:
        return self.name


@dataclass(frozen=True)
class _Tensor:
    """All that Triton asks of a tensor."""

    dtype: _Dtype
    aligned: bool = True
    small: bool = True

    def data_ptr(self) -> int:
        return 0 if self.aligned else 1

    def ptr_range(self) -> int:
        return 0 if self.small else SMALL_STORAGE + 1


def _describe_tensor(tensor: Any) -> dict[str, Any] | None:
    if tensor is None:
        return None
    if type(tensor) is TensorDescriptor:
        return {"dtype": [str(tensor.base.dtype), tensor.base.dtype.itemsize], "block": list(tensor.block_shape)}
    return {
        "dtype": [str(tensor.dtype), tensor.dtype.itemsize],
        "aligned": tensor.data_ptr() % ALIGNMENT == 0,
        "small": tensor.untyped_storage().size() <= SMALL_STORAGE,
    }


def _make_up_tensor(fields: Mapping[str, Any] | None) -> Any:
    if fields is None:
        return None
    dtype = _Dtype(*fields["dtype"])
    if block := fields.get("block"):
        return TensorDescriptor(_Tensor(dtype), block, [*[ALIGNMENT] * (len(block) - 1), 1], block)
    return _Tensor(dtype, fields["aligned"], fields["small"])


def encode(value: Any) -> Any:
    if value is None or isinstance(value, (int, float, str)):
        return value
    if isinstance(value, tl.constexpr):
        return ["constexpr", encode(value.value)]
    if isinstance(value, tl.dtype):
        return ["dtype", value.codegen_name()]
    if isinstance(value, triton.JITFunction):
        return ["function", _locate(value.fn)]
    if isinstance(value, tuple):
        return ["tuple", _locate(type(value)) if hasattr(value, "_fields") else None, *map(encode, value)]
    raise TypeError(f"{value!r} cannot be a kernel's constant")


def decode(value: Any) -> Any:
    match value:
        case ["constexpr", inner]:
            return tl.constexpr(decode(inner))
        case ["dtype", name]:
            return getattr(tl, name)
        case ["function", place]:
            return _find(*place)
        case ["tuple", place, *items]:
            return (_find(*place)._make if place else tuple)(map(decode, items))
    return value


def _locate(member: Any) -> list[str | None]:
    """Its module and name, and the module's file if that is not one of ours."""
    module = member.__module__
    if module.startswith(f"{PACKAGE}."):
        return [module.removeprefix(PACKAGE), member.__qualname__, None]
    return [module.strip("_"), member.__qualname__, sys.modules[module].__file__]


def _find(module: str, name: str, file: str | None) -> Any:
    if file and module not in sys.modules:
        spec = importlib.util.spec_from_file_location(module, file)
        assert spec is not None
        assert spec.loader is not None
        sys.modules[module] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[module])
    return getattr(importlib.import_module(module, PACKAGE), name)
