"""Faults in what Triton's own launcher needs, and the bundled kernels do not: a C compiler, headers, libraries."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import replace

from .. import remedies
from ..advice import on_radeon, with_backends
from ..findings import NOTE, WARNING, Fault, Finding, Sign
from ..snapshot import Snapshot

OLDEST_VC_RUNTIME = (14, 42)  # what triton-windows' README asks for
NOT_FOUND = r"not found|No such file|C1083|LNK1104|could not open"  # MSVC's words are translated; its codes are not

PYTHON_HEADERS = Fault(
    "python-headers",
    "Python's headers or libraries are missing",
    "Triton compiles a small module against them, for SageAttention and torch.compile. The portable ComfyUI comes "
    "without the folders include and libs. The pack's kernels need neither.",
    "Add them for this very Python version.",
    remedies.add_python_headers,
    (
        Sign("Python.h", NOT_FOUND),
        Sign("Failed to find Python libs"),
        Sign("python3", rf"^(?=.*python3\d+t?\.lib).*({NOT_FOUND})"),
    ),
)
BAD_CC = Fault(
    "compiler-variable",
    "CC names a compiler that Triton cannot use",
    ("Triton runs it as one program, which must exist.", on_radeon("On a Radeon under Windows it must be clang.")),
    "Remove it, here, in the script that starts ComfyUI and in the system's variables. The pack then finds one.",
    remedies.setting("CC", None),
)
NO_COMPILER = Fault(
    "compiler-missing",
    "There is no C compiler",
    "Triton compiles a small C module for SageAttention and torch.compile. The pack's kernels need none.",
    with_backends("Install one, or choose {quantised} in the selector."),
    remedies.install_compiler,
    (Sign("Failed to find C compiler"), Sign("Failed to find C++ compiler"), Sign("Compiler: cl is not found")),
)
NO_MSVC = Fault(
    "msvc-missing",
    "MSVC or the Windows SDK is missing",
    (
        "Compiling C on Windows takes their headers, as a package's build does.",
        on_radeon("So does Triton's launcher on a Radeon."),
        "The pack's kernels need neither.",
    ),
    "Install Visual Studio's Build Tools with the C++ workload, which brings both.",
    remedies.install_compiler,
    (
        Sign("Failed to find MSVC"),
        Sign("Failed to find Windows SDK"),
        Sign("unable to find a Visual Studio installation"),
        Sign("Microsoft Visual C++ 14.0 or greater is required"),
        Sign("vcruntime.h", NOT_FOUND),
        Sign("'stdlib.h' file not found"),
    ),
)
HELPER = Fault(
    "triton-helper",
    "Triton could not compile its C helper",
    "The compiler's own complaint stands further up in the console. In the portable ComfyUI it is mostly Python's "
    "missing include and libs; it may also be MSVC, or the GPU's own development files.",
    with_backends(
        "The pack's kernels need no helper: start ComfyUI without --use-sage-attention, bypass nodes that compile the "
        "model, and choose {quantised} in the selector. To keep those, mend what the doctor finds on that machine."
    ),
    remedies.pack("doctor"),
    tuple(Sign(source, r"Command '\[") for source in ("cuda_utils.c", "hip_utils.c", "__triton_launcher.c")),
    gives_way_to=(PYTHON_HEADERS.id, NO_MSVC.id, "rocm-sdk-missing"),
)
VC_RUNTIME = Fault(
    "vc-runtime",
    "The Visual C++ runtime is missing or old",
    "Triton needs version 14.42 or later. A copy beside python.exe is loaded before the system's.",
    "Close ComfyUI, install the newest, and copy it over Python's own.",
    remedies.update_vc_runtime,
    (Sign("DLL load failed while importing libtriton"), Sign("Microsoft Visual C++ Redistributable is not installed")),
    WARNING,
)
NO_PIP = Fault(
    "pip-missing",
    "This Python has no pip",
    "uv makes environments without it, and uv itself is not on PATH.",
    "Add it before any command in this report that uses it.",
    lambda snapshot: [snapshot.shell.command(*snapshot.python.start, "-m", "ensurepip")],
    (Sign("No module named pip"),),
    NOTE,
)
OLD_SETUPTOOLS = Fault(
    "setuptools-old",
    "setuptools is too old for this Python",
    "It uses a part of Python that 3.12 removed.",
    "Update it.",
    lambda snapshot: [remedies.install(snapshot, "--upgrade", "setuptools")],
    (Sign("module 'pkgutil' has no attribute 'ImpImporter'"),),
)


def check(snapshot: Snapshot) -> Iterator[Finding]:
    if not snapshot.python.pip and not snapshot.python.uv:
        yield NO_PIP.found(snapshot)
    if snapshot.torch is None or not (snapshot.gpu or snapshot.adapters):
        return
    for library in snapshot.windows_tools.runtime if snapshot.windows_tools else ():
        if library.version is None:
            yield VC_RUNTIME.found(snapshot, f"{library.path} is missing")
        elif library.version < OLDEST_VC_RUNTIME:
            yield VC_RUNTIME.found(snapshot, f"{library.path} is version {library.version[0]}.{library.version[1]}")
    yield from for_compiler_users(snapshot, [*check_headers(snapshot), *_check_compiler(snapshot)])


def for_compiler_users(snapshot: Snapshot, findings: Iterable[Finding]) -> list[Finding]:
    """Nothing, unless an installed package needs the compiler."""
    users = " and ".join(snapshot.compiler_users)
    return [replace(found, severity=WARNING, title=f"{found.title} (only for {users})") for found in findings if users]


def _check_compiler(snapshot: Snapshot) -> Iterator[Finding]:
    chosen = snapshot.environment.get("CC")
    needs_clang = snapshot.windows and snapshot.rocm
    if chosen is not None and (not snapshot.compiler or (needs_clang and "clang" not in chosen.lower())):
        yield BAD_CC.found(snapshot, f"CC={chosen}")
    elif not snapshot.compiler and not needs_clang:  # There, ROCm is what is missing.
        yield NO_COMPILER.found(snapshot)


def check_headers(snapshot: Snapshot) -> Iterator[Finding]:
    python, tools = snapshot.python, snapshot.windows_tools
    if missing := [name for name, present in (("include", python.headers), ("libs", python.libs)) if not present]:
        yield PYTHON_HEADERS.found(snapshot, f"no {' and no '.join(missing)} for {python.executable}")
    radeon = snapshot.rocm or (snapshot.gpu and snapshot.gpu.zluda)  # On NVIDIA, Triton's own TinyCC needs neither.
    if tools and radeon and not (tools.msvc and tools.windows_sdk):
        yield NO_MSVC.found(snapshot, "no Windows SDK" if tools.msvc else "no MSVC")
