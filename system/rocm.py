"""Supplies what Triton needs to find ROCm, so that nobody has to start ComfyUI from a batch file."""

from __future__ import annotations

import functools
import logging
import os
import shutil
import sys
import sysconfig
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from . import packages
from .rocm_sdks import RocmSdk, find_sdks

logger = logging.getLogger(__name__)

# Child processes inherit what we supplied. This names it, so that a doctor there does not take it for the user's.
SUPPLIED_VARIABLE = "ATTENTION_PACK_SUPPLIED"
PIP_CLANG = "_rocm_sdk_core/lib/llvm/bin/clang-cl.exe"


@dataclass(frozen=True)
class TritonFinds:
    """What the installed Triton finds with no help."""

    compiler: bool  # a C compiler that can read HIP's headers; the bundled TinyCC cannot
    headers: bool  # the wheels of triton-windows 3.6 lack them
    runtime: bool = True  # or cannot be told: older builds accept only the name amdhip64.dll


def prepare_triton() -> dict[str, str]:
    """Set the variables that Triton needs on ROCm and the user has not set, and return them. Acts once."""
    return dict(_prepare_once())


def missing_settings(
    environment: Mapping[str, str], sdks: Sequence[RocmSdk], finds: TritonFinds, windows: bool
) -> dict[str, str]:
    """Triton reads neither CXX nor DISTUTILS_USE_SDK for a kernel, and full paths make PATH needless."""
    settings = {}
    if not finds.compiler and (clang := next((sdk.clang for sdk in sdks if sdk.clang), None)):
        settings["CC"] = clang
    # On Linux, Triton brings the headers and takes the runtime that torch has loaded.
    complete = next((sdk for sdk in sdks if sdk.headers), None)
    if windows and complete and not (finds.headers and complete.source == "pip"):
        settings["ROCM_HOME"] = complete.root
    # The HIP SDK's library has its version in its name, and Triton searches only for the bare one.
    if not finds.runtime and (runtime := next((sdk.runtime for sdk in sdks if sdk.runtime), None)):
        settings["TRITON_LIBHIP_PATH"] = runtime
    return {name: value for name, value in settings.items() if not environment.get(name)}


def triton_finds(triton: Path, platlib: Path, windows: bool) -> TritonFinds:
    """Judged by Triton's files and not its version, since AMD and others publish builds of their own."""
    headers = (triton / "backends/amd/include/hip/hip_runtime.h").is_file()
    if not windows:
        return TritonFinds(compiler=bool(shutil.which("gcc") or shutil.which("clang")), headers=headers)
    pip_core = platlib / "_rocm_sdk_core"
    looks_in_pip = packages.file_mentions(triton / "runtime/build.py", pip_core.name)
    takes_any_name = packages.file_mentions(triton / "backends/amd/driver.py", '"amdhip64" in os.path.basename')
    return TritonFinds(
        compiler=looks_in_pip and (platlib / PIP_CLANG).is_file(),
        headers=headers,
        runtime=pip_core.is_dir() or any(platlib.glob("torch/lib/amdhip64*.dll")) or not takes_any_name,
    )


def supply(windows: bool) -> dict[str, str]:
    torch, triton = packages.torch_build(), packages.module_path("triton")
    if torch is None or not torch.hip or triton is None:
        return {}
    inherited = {name: os.environ[name] for name in os.getenv(SUPPLIED_VARIABLE, "").split() if name in os.environ}
    finds = triton_finds(triton, Path(sysconfig.get_path("platlib")), windows)
    settings = missing_settings(os.environ, find_sdks(os.environ, windows), finds, windows)
    if settings:
        os.environ.update(settings)
        os.environ[SUPPLIED_VARIABLE] = " ".join({**inherited, **settings})
        said = ", ".join(f"{name}={value}" for name, value in settings.items())
        logger.info("Attention Pack: set %s, so that Triton finds ROCm.", said)
        _tell_imported_triton(settings)
    return {**inherited, **settings}


def _tell_imported_triton(settings: Mapping[str, str]) -> None:
    # ComfyUI may use Triton before any custom node, and Triton reads ROCM_HOME and CC only once.
    folders = getattr(sys.modules.get("triton.backends.amd.driver"), "include_dirs", None)
    if "ROCM_HOME" in settings and isinstance(folders, list):
        folders.insert(1, str(Path(settings["ROCM_HOME"], "include")))  # after Triton's own, before an older SDK's
    for name in ("get_cc", "_find_compiler"):
        if forget := getattr(getattr(sys.modules.get("triton.runtime.build"), name, None), "cache_clear", None):
            forget()


@functools.cache
def _prepare_once() -> dict[str, str]:
    return supply(windows=sys.platform == "win32")
