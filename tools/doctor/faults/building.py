"""Faults that stop a build of flash-attention."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import replace

from ....system import packages
from .. import remedies
from ..advice import amd_page, on_radeon
from ..findings import NOTE, Fault, Finding, Remedy, Sign
from ..snapshot import Snapshot
from .toolchain import NOT_FOUND

OLDEST_MSVC = (14, 43)  # the compiler 19.43, which TheRock's libraries link against
UTF8_CODE_PAGE = "65001"


def _build_ck(*arguments: str) -> Remedy:
    """Other packages' builds fail in the same ways, and this one is of no use to a GeForce."""
    return lambda snapshot: [] if snapshot.vendor == "nvidia" else remedies.pack("build-ck", *arguments)(snapshot)


_BUILD = _build_ck()

NO_DEVEL = Fault(
    "build-no-devel",
    "ROCm's development files are missing",
    "The build needs hipcc, and the headers of the libraries that torch includes. rocm[devel] has them.",
    (
        "Install them from the index that torch came from.",
        "With a system ROCm, install its rocm-hip-sdk package instead.",
        amd_page,
    ),
    remedies.install_rocm,
    (
        Sign("thrust/complex.h", NOT_FOUND),
        Sign("hipsparse/hipsparse.h", NOT_FOUND),
        Sign("hipsolver/hipsolver.h", NOT_FOUND),
        Sign("hipblas", rf"hipblas\w*\.h.*({NOT_FOUND})"),
        Sign("cannot find ROCm device library"),
    ),
)
OLD_MSVC = Fault(
    "build-msvc-old",
    "MSVC is older than 19.43",
    "The libraries that the build links to use parts of the C++ library that came with Visual Studio 17.13.",
    "Update the Build Tools.",
    remedies.install_compiler,
    (Sign("__std_", r"LNK20(01|19)|undefined symbol"),),
)
LONG_PATHS = Fault(
    "build-long-paths",
    "Long paths are turned off",
    "The build's generated files have names that pass Windows' limit of 260 characters.",
    "Run this as administrator, and restart Windows.",
    remedies.allow_long_paths,
    (Sign("Filename too long"), Sign("Filename longer than 260 characters")),
)
AWKWARD_PATH = Fault(
    "build-path",
    "A path has spaces or letters beyond ASCII",
    "hipcc splits paths at spaces, and the linker's list of files is written in ASCII.",
    "Use a plain path such as C:\\ai or /opt/ai, for ComfyUI with its Python and for the build's --folder.",
)
CODE_PAGE = Fault(
    "build-code-page",
    "The system's text encoding is not UTF-8",
    "The build's scripts then misread their own files and the compiler's messages.",
    ("Set this before a build by hand.", on_radeon("build-ck does.")),
    remedies.setting("PYTHONUTF8", "1"),
    (Sign("UnicodeDecodeError", r"'(gbk|cp9\d\d|charmap|oem)' codec"),),
    NOTE,
)
WRAPPED_COMPILER = Fault(
    "build-sccache",
    "sccache stands in front of the compiler",
    "It takes hipcc for NVIDIA's compiler, and stops.",
    "build-ck leaves it out of its build.",
    _BUILD,
    (Sign("sccache", r"Compiler not supported|sccache: error"),),
)
WRONG_LINKER = Fault(
    "build-wrong-linker",
    "The first link.exe on PATH is not Microsoft's",
    "Git and MSYS have a program of that name, which makes links between files.",
    ("Build in Visual Studio's own prompt, which puts MSVC's first.", on_radeon("build-ck does that too.")),
    _BUILD,
    (Sign("link: extra operand"), Sign("link.exe", r"(?i)usr[\\/]+bin[\\/]+link\.exe.*failed")),
)
COMMAND_TOO_LONG = Fault(
    "build-command-too-long",
    "A command or a path is too long for Windows",
    (
        "A path has passed 260 characters, or a command 32,767.",
        on_radeon("Linking Composable Kernel's 2,669 objects does the second, without a response file."),
    ),
    (
        on_radeon("For Composable Kernel, build the pinned revision, which uses a response file."),
        "For a path, run the reg command as administrator.",
    ),
    lambda snapshot: [*_BUILD(snapshot), *remedies.allow_long_paths(snapshot)],
    (Sign("WinError 206"), Sign("The command line is too long")),
)
NO_ARCH = Fault(
    "build-no-arch",
    "The build could not tell which GPU it is for",
    "It asked for the native target, and no GPU was visible, as in a container.",
    "Name the card. By hand, set GPU_ARCHS.",
    lambda snapshot: remedies.pack("build-ck", "--arch", remedies.radeon_arch(snapshot) or "gfx1100")(snapshot),
    (Sign("cannot determine amdgcn architecture"), Sign("GPU_ARCHS not set")),
)
UNSUPPORTED_ARCH = Fault(
    "build-unsupported-arch",
    "This flash-attention has no Composable Kernel code for the card",
    "RDNA3 and RDNA4 came after release 2.8.3. RDNA2 and gfx1103 have none.",
    "Build the pinned revision. If it refuses the card, use fa2_triton, or --backend triton.",
    _BUILD,
    (
        Sign("Invalid archs:"),
        Sign("One of GPU archs of"),
        Sign("BUFFER_RESOURCE_3RD_DWORD", r"error|identifier|^\s*'CK_"),
    ),
)
OUT_OF_MEMORY = Fault(
    "build-out-of-memory",
    "The compiler ran out of memory",
    "Too many files were compiled at once.",
    "Close other programs, and run fewer jobs. By hand, set MAX_JOBS.",
    _build_ck("--jobs", "2"),
    (
        Sign("Killed signal terminated program"),
        Sign("unable to execute command: Killed"),
        Sign("LLVM ERROR: out of memory"),
        Sign("error C1060"),
    ),
)
TWO_PROMPTS = Fault(
    "build-distutils-sdk",
    "Visual Studio's prompt is active, and the build was not told",
    "torch refuses to build then.",
    ("Set this first.", on_radeon("build-ck does.")),
    remedies.setting("DISTUTILS_USE_SDK", "1"),
    (Sign("DISTUTILS_USE_SDK is not set"),),
)
GENERATOR_HIDDEN = Fault(
    "build-embedded-path",
    "The portable Python cannot run Composable Kernel's generator",
    "It imports only from the folders in its ._pth file, and the generator's own is not among them.",
    "Add that folder to the file. build-ck prints the line for its checkout.",
    remedies.pack("build-ck", "--dry-run"),
    (Sign("No module named 'codegen'"),),
)


def check(snapshot: Snapshot) -> Iterator[Finding]:
    """As notes, and only where the card runs on ROCm: none of this matters until its owner builds."""
    if not snapshot.rocm:
        return
    for finding in (*blockers(snapshot), *_handled_by_build(snapshot)):
        yield replace(finding, severity=NOTE, title=f"{finding.title} (only for building flash-attention)")


def blockers(snapshot: Snapshot, *paths: str) -> Iterator[Finding]:
    """What stops a Composable Kernel build that also uses these paths."""
    sdk, tools = snapshot.sdks[0] if snapshot.sdks else None, snapshot.windows_tools
    if sdk is None or not (sdk.hipcc and sdk.headers) or "_rocm_sdk_core" in sdk.root:
        yield NO_DEVEL.found(snapshot, f"only {sdk.root}" if sdk else "no ROCm")
    if tools and tools.msvc and packages.release(tools.msvc.version) < OLDEST_MSVC:
        yield OLD_MSVC.found(snapshot, f"toolset {tools.msvc.version}")
    if tools and not tools.long_paths:
        yield LONG_PATHS.found(snapshot)
    # torch does not quote these for the shell on Linux either, but there any letter will do.
    awkward = re.compile(r"[^!-~]" if tools else r"\s")
    if found := [path for path in (snapshot.python.executable, *paths) if awkward.search(path)]:
        yield AWKWARD_PATH.found(snapshot, ", ".join(found))


def _handled_by_build(snapshot: Snapshot) -> Iterator[Finding]:
    environment, tools = snapshot.environment, snapshot.windows_tools
    if wrapped := [name for name in ("CC", "CXX", "PYTORCH_NVCC") if "sccache" in environment.get(name, "")]:
        yield WRAPPED_COMPILER.found(snapshot, f"{wrapped[0]}={environment[wrapped[0]]}")
    if tools and (linker := snapshot.programs.get("link")) and "msvc" not in linker.lower():
        yield WRONG_LINKER.found(snapshot, linker)
    if tools and tools.code_page != UTF8_CODE_PAGE and environment.get("PYTHONUTF8") != "1":
        yield CODE_PAGE.found(snapshot, f"code page {tools.code_page}")
