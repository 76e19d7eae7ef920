"""The GPU, driver and software that a measurement or a fault holds for."""

from __future__ import annotations

import ctypes
import functools
import platform
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from . import packages, tritons
from .cards import display_adapters
from .gpu import UNKNOWN, Gpu, detect

if TYPE_CHECKING:
    import torch

AMDGPU_VERSION = Path("/sys/module/amdgpu/version")


def fingerprint(device: torch.device) -> dict[str, str]:
    """Its "gpu", "arch", "driver", "torch" and "triton". The last is "" where there is none."""
    import torch

    gpu = detect(device)
    triton = tritons.serving(gpu)
    return {
        "gpu": gpu.name,
        "arch": gpu.arch,
        "driver": driver_version(gpu),
        "torch": str(torch.__version__),
        "triton": f"{triton.version} (private)" if triton and triton.private else _triton_version(),
    }


@functools.cache
def driver_version(gpu: Gpu) -> str:
    if gpu.vendor == "none":
        return "none"
    if sys.platform == "win32":
        return windows_driver(gpu.name) or UNKNOWN
    if gpu.vendor == "nvidia":
        return _nvidia_driver() or UNKNOWN
    try:
        return AMDGPU_VERSION.read_text("ascii").strip()
    except (OSError, ValueError):  # The amdgpu that comes with Linux has no version of its own.
        return f"Linux {platform.release()}"


@functools.cache
def _triton_version() -> str:
    return ", ".join(packages.installed_tritons().values())


@functools.cache
def cuda_of_driver() -> int | None:
    """The major version of the newest CUDA that NVIDIA's driver runs; None without one. It starts no GPU."""
    try:
        library = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return None
    version = ctypes.c_int()
    library.cuDriverGetVersion(ctypes.byref(version))
    return version.value // 1000 or None


def _nvidia_driver() -> str | None:
    try:
        nvml = ctypes.CDLL("libnvidia-ml.so.1")
    except OSError:
        return None
    if nvml.nvmlInit_v2():
        return None
    version = ctypes.create_string_buffer(96)
    nvml.nvmlSystemGetDriverVersion(version, len(version))
    nvml.nvmlShutdown()
    return version.value.decode("ascii", "replace")


def windows_driver(gpu_name: str) -> str:
    """The version that Device Manager shows for this card, or every adapter's if it goes by another name there."""
    adapters = display_adapters()
    own = [version for name, version in adapters if name.lower() in gpu_name.lower()]
    return ", ".join(sorted(set(own or [version for _, version in adapters])))
