"""Finds the ROCm installations on this machine."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from . import packages

ROOT_VARIABLES = ("ROCM_HOME", "HIP_PATH", "ROCM_PATH")  # in the order that triton-windows tries them
LINUX_ROOTS = ("/opt/rocm", "/usr")
LLVM_FOLDERS = ("lib/llvm/bin", "llvm/bin", "bin")  # pip and new Linux installs; old ones; the HIP SDK


@dataclass(frozen=True)
class RocmSdk:
    """One installation. Each path is None where that part is missing."""

    source: str  # "pip", "HIP SDK" or "system"
    root: str
    version: str | None = None
    headers: str | None = None
    runtime: str | None = None
    clang: str | None = None  # clang-cl on Windows
    hipcc: str | None = None
    device_libraries: str | None = None


def find_sdks(environment: Mapping[str, str] = os.environ, windows: bool = sys.platform == "win32") -> list[RocmSdk]:
    """Every installation, best first: pip's, then the one that a variable names, then those in the usual places."""
    outside = "HIP SDK" if windows else "system"
    named = [Path(environment[name]) for name in ROOT_VARIABLES if environment.get(name)]
    candidates = [("pip", root) for root in _pip_roots()]
    candidates += [(outside, root) for root in [*named, *_usual_roots(environment, windows)]]
    sdks: dict[str, RocmSdk] = {}
    for source, root in candidates:
        sdk = _inspect(source, root, windows)
        if sdk.headers or sdk.runtime:
            sdks.setdefault(os.path.normcase(os.path.realpath(root)), sdk)
    return list(sdks.values())


def _pip_roots() -> Iterator[Path]:
    # `rocm-sdk path --root` would unpack gigabytes on first use, so look where it and rocm_sdk would.
    if package := packages.module_path("rocm_sdk"):
        yield from sorted(package.parent.glob("_rocm_sdk_devel*"))
        yield from sorted(package.parent.glob("_rocm_sdk_core*"))


def _usual_roots(environment: Mapping[str, str], windows: bool) -> list[Path]:
    if not windows:
        return [*map(Path, LINUX_ROOTS[:1]), *newest_first(Path("/opt").glob("rocm-*")), *map(Path, LINUX_ROOTS[1:])]
    programs = environment.get("PROGRAMFILES")
    return newest_first(Path(programs).glob("AMD/ROCm/*")) if programs else []


def newest_first(folders: Iterable[Path]) -> list[Path]:
    """Folders that are named after versions, such as 6.10 and 6.4."""
    return sorted(folders, key=lambda folder: [int(part) for part in re.findall(r"\d+", folder.name)], reverse=True)


def _inspect(source: str, root: Path, windows: bool) -> RocmSdk:
    def first(*patterns: str) -> str | None:
        try:
            return next((str(path) for pattern in patterns for path in sorted(root.glob(pattern))), None)
        except (OSError, ValueError):
            return None

    clang = "clang-cl.exe" if windows else "clang"
    runtimes = ["bin/amdhip64*.dll"] if windows else ["lib/libamdhip64.so*", "lib64/libamdhip64.so*"]
    return RocmSdk(
        source=source,
        root=str(root),
        version=packages.installed_version("rocm") if source == "pip" else _header_version(root),
        headers=str(root / "include") if first("include/hip/hip_runtime.h") else None,
        runtime=first(*runtimes),
        clang=first(*(f"{folder}/{clang}" for folder in LLVM_FOLDERS)),
        hipcc=first("bin/hipcc.exe", "bin/hipcc.bat") if windows else first("bin/hipcc"),
        device_libraries=first("lib/llvm/amdgcn/bitcode", "amdgcn/bitcode", "lib/amdgcn/bitcode"),
    )


def _header_version(root: Path) -> str | None:
    try:
        header = (root / "include/hip/hip_version.h").read_text(encoding="utf-8", errors="replace")
    except (OSError, ValueError):
        return None
    return ".".join(re.findall(r"#define HIP_VERSION_(?:MAJOR|MINOR) (\d+)", header)) or None
