"""One GPU's loaded kernels, and how a launch's arguments become the bytes that its runtime takes."""

from __future__ import annotations

import ctypes
import functools
import struct
import threading
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from ...system.gpu import Gpu, detect
from ...system.runtimes.cuda import TENSOR_MAP_BYTES, Box, Cuda
from ...system.runtimes.opening import open_runtime
from ...system.runtimes.runtime import Runtime
from . import compiler
from .binary import Binary
from .dialect import TensorDescriptor
from .request import ALIGNMENT, SMALL_STORAGE, encode

TENSOR_MEMORY_COLUMNS = 512
MOST_TENSOR_MAPS = 1024  # torch hands out the same addresses at every step.
MOST_BRIEFS = 1024
MAP_TYPE_FOR_DRIVER = {8: 10, 9: 8, 10: 9}  # Triton reports the numbers that PTX uses, of which these differ.
UNSUPPORTED_NEEDS = ("global_scratch_size", "profile_scratch_size", "launch_cooperative_grid", "launch_pdl")


class OutOfResources(RuntimeError):
    """The tile is too large for this GPU."""

    def __init__(self, needed: int, limit: int, what: str) -> None:
        super().__init__(f"out of resource: the kernel needs {needed} {what}, and the GPU has {limit}")


class Function:
    """A kernel that is loaded, for as long as the process lives: a captured graph may hold it."""

    def __init__(self, binary: Binary, formats: Sequence[str], runtime: Runtime) -> None:
        """`formats` has struct's code for each value that `start` will get."""
        self.binary = binary
        self._runtime = runtime
        self._handle, most_threads = runtime.load(binary.image, binary.name, binary.metadata.shared)
        if binary.threads > most_threads:
            raise OutOfResources(binary.threads, most_threads, "threads")
        self._block = (binary.threads, 1, 1, binary.metadata.shared)
        parameters = binary.parameters()
        self._pack = _layout(binary.name, parameters, formats).pack_into
        self._values = ctypes.create_string_buffer(sum(parameters[-1]))  # What is not packed stays null.
        first = ctypes.addressof(self._values)
        self._addresses = (ctypes.c_void_p * len(parameters))(*(first + offset for offset, _ in parameters))
        self._lock = threading.Lock()  # The runtime has copied the values by the time that it returns.

    def start(self, grid: Sequence[int], stream: ctypes.c_void_p, values: Sequence[Any]) -> None:
        if 0 in grid:
            return
        with self._lock:
            self._pack(self._values, 0, *values)
            status = self._runtime.launch(self._handle, *grid, *self._block, stream, self._addresses, None)
        if status:
            raise self._runtime.error(status, f"the launch of {self.binary.name}")

    @functools.cached_property
    def boxes(self) -> list[Box]:
        """One for each descriptor among the arguments."""
        return [
            Box(tuple(it.block_size), MAP_TYPE_FOR_DRIVER.get(it.elem_type, it.elem_type), it.elem_size, it.swizzle)
            for it in getattr(self.binary.metadata, "tensordesc_meta", None) or ()
        ]


class Device:
    def __init__(self, index: int) -> None:
        self.index = index
        self.gpu = detect(torch.device("cuda", index))
        self.runtime = open_runtime(index, self.gpu.vendor, self.gpu.zluda)
        self.functions: dict[tuple[Any, ...], Function] = {}
        self.described = functools.lru_cache(MOST_TENSOR_MAPS)(self._described)
        self._addresses_by_size = self.gpu.vendor == "amd"

    def stream(self) -> ctypes.c_void_p:
        """torch's current one, which is also how a graph captures launches."""
        return self.runtime.stream(torch._C._cuda_getCurrentRawStream(self.index))

    def specialization(self, argument: Any) -> Any:
        """All that is compiled in or checked about a tensor argument."""
        if argument is None:
            return None
        if type(argument) is TensorDescriptor:
            return argument.base.dtype, argument.base.get_device(), *argument.block_shape
        small = self._addresses_by_size and argument.untyped_storage().size() <= SMALL_STORAGE
        return argument.dtype, argument.get_device(), argument.data_ptr() % ALIGNMENT == 0, small

    def launch(
        self,
        kernel: Any,
        grid: Sequence[int],
        arguments: Sequence[Any],
        constants: Mapping[str, Any],
        options: Mapping[str, Any],
    ) -> Function:
        function, values = self.bind(kernel, arguments, constants, options)
        function.start(grid, self.stream(), values)
        return function

    def bind(
        self, kernel: Any, arguments: Sequence[Any], constants: Mapping[str, Any], options: Mapping[str, Any]
    ) -> tuple[Function, list[Any]]:
        """The loaded kernel, and the values that its `start` takes."""
        tensors = arguments[: kernel.tensor_count]
        key = (kernel.fn, *map(self.specialization, tensors), *constants, *map(_brief, constants.values()))
        key += tuple(options.items())
        function = self.functions.get(key)
        if function is None:
            function = self.functions.setdefault(key, self._load(kernel, arguments, constants, options))
        values: list[Any] = []
        descriptors = 0
        for tensor in tensors:
            if type(tensor) is TensorDescriptor:
                layout = tuple(tensor.shape), tuple(tensor.strides), function.boxes[descriptors]
                values += self.described(tensor.base.data_ptr(), *layout)
                descriptors += 1
            elif tensor is not None:
                values.append(tensor.data_ptr())
        values += arguments[kernel.tensor_count :]
        return function, values

    def _described(self, address: int, shape: tuple[int, ...], strides: tuple[int, ...], box: Box) -> tuple[Any, ...]:
        """The values that a descriptor is passed as."""
        assert isinstance(self.runtime, Cuda)
        return self.runtime.tensor_map(address, shape, strides, box), *shape, *strides

    def _load(
        self, kernel: Any, arguments: Sequence[Any], constants: Mapping[str, Any], options: Mapping[str, Any]
    ) -> Function:
        formats: list[str] = []
        for argument in arguments[: kernel.tensor_count]:
            if argument is None:
                continue
            described = type(argument) is TensorDescriptor
            tensor = argument.base if described else argument
            if tensor.get_device() != self.index:  # The kernel would fault, and take the GPU's context with it.
                raise ValueError(f"{kernel.fn.__name__} runs on cuda:{self.index}, and got a tensor on {tensor.device}")
            rank = len(argument.shape)
            formats += [f"{TENSOR_MAP_BYTES}s", *"i" * rank, *"q" * rank] if described else ["Q"]
        binary = compiler.build(kernel, arguments, constants, options, self.gpu)
        _check_needs(binary, self.gpu)
        return Function(binary, [*formats, *kernel.scalar_formats], self.runtime)


on_index = functools.cache(Device)
_briefs: dict[int, tuple[Any, str]] = {}


def _brief(constant: Any) -> Any:
    """Something quick to hash. A tuple of Triton's constexprs takes longer than a whole launch."""
    if not isinstance(constant, tuple):
        return constant
    known = _briefs.get(id(constant))
    if known is None:
        if len(_briefs) >= MOST_BRIEFS:
            _briefs.clear()
        known = _briefs[id(constant)] = constant, repr(encode(constant))  # It is held, so that its id stays its own.
    return known[1]


def _check_needs(binary: Binary, gpu: Gpu) -> None:
    needs = vars(binary.metadata)
    if needs["shared"] > gpu.shared_memory:
        raise OutOfResources(needs["shared"], gpu.shared_memory, "bytes of shared memory")
    if (needs.get("tmem_size") or 0) > TENSOR_MEMORY_COLUMNS:
        raise OutOfResources(needs["tmem_size"], TENSOR_MEMORY_COLUMNS, "columns of tensor memory")
    if unmet := [name for name in UNSUPPORTED_NEEDS if needs.get(name)] + ["num_ctas"] * (needs["num_ctas"] > 1):
        raise compiler.CompileError(f"{binary.name} asks for {', '.join(unmet)}, which the launcher does not provide")


def _layout(name: str, parameters: Sequence[tuple[int, int]], formats: Sequence[str]) -> struct.Struct:
    """Refuses a Triton that passes arguments in another way, where a launch would corrupt memory."""
    declared = [size for _, size in parameters]
    given = [struct.calcsize(f"<{code}") for code in formats]
    if declared[: len(given)] != given or set(declared[len(given) :]) - {8}:
        raise compiler.CompileError(f"{name} takes parameters of {declared} bytes, and the launcher has {given}")
    layout = "<"
    for (offset, _), code in zip(parameters, formats, strict=False):
        layout += f"{offset - struct.calcsize(layout)}x{code}"
    return struct.Struct(layout)
