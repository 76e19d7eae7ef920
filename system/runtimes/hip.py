"""AMD's runtime, as hip_runtime_api.h declares it."""

from __future__ import annotations

import ctypes
import re

from .runtime import MOST_THREADS, GpuRuntimeError, Runtime, loaded_library

WINDOWS_VERSIONS = range(12, 5, -1)  # Before 6, the library's name had none.
PROPERTIES_BYTES = 8192  # hipDeviceProp_t takes 1472 in HIP 6 and 7.
NAME_BYTES = 256  # its first field
ZLUDA_STREAM = 1  # CudaObjectKind::Stream


class Hip(Runtime):
    def __init__(self, index: int, version: str | None = None) -> None:
        """`version` is that of the HIP that torch was built for."""
        library = _library(version)
        if library is None:
            raise GpuRuntimeError("torch has not loaded AMD's runtime, amdhip64, so there is none to launch through")
        super().__init__(library, index)
        library.hipGetErrorString.restype = ctypes.c_char_p
        self.launch = library.hipModuleLaunchKernel

    def load(self, image: bytes, name: str, shared_bytes: int) -> tuple[ctypes.c_void_p, int]:
        module, function, threads = ctypes.c_void_p(), ctypes.c_void_p(), ctypes.c_int()
        self.stream(0)
        self.call("hipModuleLoadData", ctypes.byref(module), image)
        self.call("hipModuleGetFunction", ctypes.byref(function), module, name.encode())
        self.call("hipFuncGetAttribute", ctypes.byref(threads), MOST_THREADS, function)
        return function, threads.value

    def stream(self, torch_stream: int) -> ctypes.c_void_p:
        return ctypes.c_void_p(torch_stream)

    def error(self, status: int, doing: str) -> GpuRuntimeError:
        self.library.hipGetLastError()  # Or torch would find it after its next kernel, and raise there too.
        text = (self.library.hipGetErrorString(status) or b"").decode(errors="replace")
        return GpuRuntimeError(f"HIP error {status} in {doing}: {text}")


class _HipObject(ctypes.Structure):
    _fields_ = (("status", ctypes.c_int), ("value", ctypes.c_void_p))


class Zluda(Hip):
    """ZLUDA's addresses and device numbers are HIP's own. Only its streams are wrapped."""

    def __init__(self, index: int) -> None:
        super().__init__(index)
        unwrap = getattr(loaded_library(["nvcuda.dll"], "libcuda"), "zluda_get_hip_object", None)
        if unwrap is None:
            raise GpuRuntimeError("this ZLUDA does not give out its HIP streams; lshqqytiger's build does")
        unwrap.argtypes, unwrap.restype = [ctypes.c_void_p, ctypes.c_int], _HipObject
        self._unwrap = unwrap

    def stream(self, torch_stream: int) -> ctypes.c_void_p:
        self.call("hipSetDevice", self.index)  # ZLUDA does so only at a thread's first CUDA call.
        found = self._unwrap(torch_stream, ZLUDA_STREAM)
        if found.status:
            raise GpuRuntimeError(f"ZLUDA does not know torch's stream (CUDA error {found.status})")
        return ctypes.c_void_p(found.value)


def reported_arch(index: int) -> str | None:
    """The device's target, which ZLUDA hides from torch. None where HIP is not loaded, or does not say."""
    library = _library(None)
    read = getattr(library, "hipGetDevicePropertiesR0600", None) or getattr(library, "hipGetDeviceProperties", None)
    properties = ctypes.create_string_buffer(PROPERTIES_BYTES)
    if read is None or read(properties, index):
        return None
    # Where gcnArchName lies differs between versions of HIP, but no other field looks like it.
    match = re.search(rb"(gfx\d{2,3}[0-9a-f])[:\0]", properties.raw[NAME_BYTES:])
    return match[1].decode() if match else None


def _library(version: str | None) -> ctypes.CDLL | None:
    majors = [*([version.partition(".")[0]] if version else []), *WINDOWS_VERSIONS]
    return loaded_library([*(f"amdhip64_{major}.dll" for major in majors), "amdhip64.dll"], "libamdhip64")
