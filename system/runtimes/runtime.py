"""What CUDA and HIP have in common."""

from __future__ import annotations

import abc
import ctypes
import os
import re
import sys
from collections.abc import Callable, Iterable
from pathlib import Path

MOST_THREADS = 0  # the same function attribute in both


class GpuRuntimeError(RuntimeError):
    """The GPU's runtime is missing, or refused a call."""


class Runtime(abc.ABC):
    """One device's. Its methods expect that device to be torch's current one."""

    # function; grid, block and shared bytes; the stream, the arguments' addresses, and extras. Returns a status.
    # It has no `argtypes`, which would cost more than the launch: pass handles as c_void_p.
    launch: Callable[..., int]

    def __init__(self, library: ctypes.CDLL, index: int) -> None:
        self.library = library
        self.index = index

    @abc.abstractmethod
    def load(self, image: bytes, name: str, shared_bytes: int) -> tuple[ctypes.c_void_p, int]:
        """The function, and the most threads that it can start with. `image` must outlive it."""

    @abc.abstractmethod
    def stream(self, torch_stream: int) -> ctypes.c_void_p:
        """Ready this thread for launches, and give the runtime's handle for one of torch's streams."""

    @abc.abstractmethod
    def error(self, status: int, doing: str) -> GpuRuntimeError: ...

    def call(self, function: str, *arguments: object) -> None:
        if status := getattr(self.library, function)(*arguments):
            raise self.error(status, function)


def loaded_library(windows_names: Iterable[str], linux_stem: str) -> ctypes.CDLL | None:
    """The copy that this process has loaded already. Another copy would know nothing of torch's memory or streams."""
    if sys.platform == "win32":
        find = ctypes.WinDLL("kernel32").GetModuleHandleW
        find.argtypes, find.restype = [ctypes.c_wchar_p], ctypes.c_void_p
        return next((ctypes.CDLL(name, handle=handle) for name in windows_names if (handle := find(name))), None)
    try:
        maps = os.fsdecode(Path("/proc/self/maps").read_bytes())
    except OSError:
        return None
    # A wheel may add a hash to the name. A file that was replaced since is marked, and still opens by its old path.
    match = re.search(rf" (/(?:.*/)?{linux_stem}(?:-\w+)?\.so[.\d]*)(?: \(deleted\))?$", maps, re.MULTILINE)
    return ctypes.CDLL(match[1], os.RTLD_NOLOAD) if match else None
