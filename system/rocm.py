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


@dataclass(frozen=True)
class TritonFinds:
    """What the installed Triton finds with no help."""

    compiler: bool  # a C compiler that can read HIP's headers; the bundled TinyCC cannot
    headers: bool  # triton-windows bundles them from 3.7 on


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
    return {name: value for name, value in settings.items() if not environment.get(name)}


def triton_finds(triton: Path, platlib: Path, windows: bool) -> TritonFinds:
    """Judged by Triton's files and not its version, since AMD and others publish builds of their own."""
    headers = (triton / "backends/amd/include/hip/hip_runtime.h").is_file()
    if not windows:
        return TritonFinds(compiler=bool(shutil.which("gcc") or shutil.which("clang")), headers=headers)
    try:
        looks_in_pip = b"_rocm_sdk_core" in (triton / "runtime/build.py").read_bytes()
    except OSError:
        looks_in_pip = False
    return TritonFinds(looks_in_pip and (platlib / "_rocm_sdk_core/lib/llvm/bin/clang-cl.exe").is_file(), headers)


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
    if "ROCM_HOME" in settings:
        _tell_imported_triton(str(Path(settings["ROCM_HOME"], "include")))
    return {**inherited, **settings}


def _tell_imported_triton(headers: str) -> None:
    # Triton reads ROCM_HOME on import, and ComfyUI may import it before any custom node.
    folders = getattr(sys.modules.get("triton.backends.amd.driver"), "include_dirs", None)
    if isinstance(folders, list) and headers not in folders:
        folders.insert(1, headers)  # after Triton's own, and before an older HIP SDK's


@functools.cache
def _prepare_once() -> dict[str, str]:
    return supply(windows=sys.platform == "win32")
