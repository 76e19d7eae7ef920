"""NVIDIA's driver, as cuda.h declares it."""

from __future__ import annotations

import ctypes
import sys
import threading
from collections.abc import Sequence
from typing import NamedTuple

from .runtime import MOST_THREADS, GpuRuntimeError, Runtime

MOST_DYNAMIC_SHARED = 8  # a function attribute
PREFER_SHARED = 1
SHARED_WITHOUT_ASKING = 48 * 1024
TENSOR_MAP_BYTES = 128  # and its alignment
L2_PROMOTION_128B = 2
# Up to this version, the driver sets a bit in the map of a small tensor that lets loads fault. CUTLASS clears it too.
LAST_DRIVER_WITH_BAD_MAPS = 13010
SMALL_TENSOR_BYTES = 128 * 1024
BAD_MAP_BIT = 1 << 85


class Box(NamedTuple):
    """What a kernel copies through a tensor map at a time."""

    shape: tuple[int, ...]
    data_type: int  # a CUtensorMapDataType
    element_bytes: int
    swizzle: int


class Cuda(Runtime):
    def __init__(self, index: int) -> None:
        try:
            super().__init__(ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"), index)
        except OSError as error:
            raise GpuRuntimeError(f"NVIDIA's driver does not load ({error})") from None
        self.launch = self.library.cuLaunchKernel
        self._thread = threading.local()
        self._version = ctypes.c_int()
        self.call("cuDriverGetVersion", ctypes.byref(self._version))

    def load(self, image: bytes, name: str, shared_bytes: int) -> tuple[ctypes.c_void_p, int]:
        module, function, threads = ctypes.c_void_p(), ctypes.c_void_p(), ctypes.c_int()
        self._enter_context()
        self.call("cuModuleLoadData", ctypes.byref(module), image)
        self.call("cuModuleGetFunction", ctypes.byref(function), module, name.encode())
        self.call("cuFuncGetAttribute", ctypes.byref(threads), MOST_THREADS, function)
        if shared_bytes > SHARED_WITHOUT_ASKING:
            self.call("cuFuncSetCacheConfig", function, PREFER_SHARED)
            self.call("cuFuncSetAttribute", function, MOST_DYNAMIC_SHARED, shared_bytes)
        return function, threads.value

    def stream(self, torch_stream: int) -> ctypes.c_void_p:
        if not hasattr(self._thread, "has_context"):
            self._enter_context()
        return ctypes.c_void_p(torch_stream)

    def error(self, status: int, doing: str) -> GpuRuntimeError:
        text = ctypes.c_char_p()
        self.library.cuGetErrorString(status, ctypes.byref(text))
        return GpuRuntimeError(f"CUDA error {status} in {doing}: {(text.value or b'').decode(errors='replace')}")

    def tensor_map(self, address: int, shape: Sequence[int], strides: Sequence[int], box: Box) -> bytes:
        """A CUtensorMap that reads zeros outside the tensor. Strides are in elements, and the last is 1."""
        rank = len(shape)
        room = ctypes.create_string_buffer(2 * TENSOR_MAP_BYTES)
        start = ctypes.addressof(room) + -ctypes.addressof(room) % TENSOR_MAP_BYTES
        wide, narrow = ctypes.c_uint64 * rank, ctypes.c_uint32 * rank
        # The driver counts dimensions from the innermost, and leaves out that one's stride.
        byte_strides = [stride * box.element_bytes for stride in strides[-2::-1]]
        self.call(
            "cuTensorMapEncodeTiled", ctypes.c_void_p(start), box.data_type, rank, ctypes.c_void_p(address),
            wide(*shape[::-1]), wide(*byte_strides), narrow(*box.shape[::-1]), narrow(*[1] * rank),
            0, box.swizzle, L2_PROMOTION_128B, 0,
        )  # fmt: skip
        bits = int.from_bytes(ctypes.string_at(start, TENSOR_MAP_BYTES), "little")
        last_byte = sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True)) * box.element_bytes
        if self._version.value <= LAST_DRIVER_WITH_BAD_MAPS and last_byte + 1 < SMALL_TENSOR_BYTES:
            bits &= ~BAD_MAP_BIT
        return bits.to_bytes(TENSOR_MAP_BYTES, "little")

    def _enter_context(self) -> None:
        """A thread has none until torch calls CUDA in it, which taking memory from torch's cache does not."""
        context, device = ctypes.c_void_p(), ctypes.c_int()
        self.call("cuCtxGetCurrent", ctypes.byref(context))
        if not context:
            self.call("cuDeviceGet", ctypes.byref(device), self.index)
            self.call("cuDevicePrimaryCtxRetain", ctypes.byref(context), device)
            self.call("cuCtxSetCurrent", context)
        self._thread.has_context = True
