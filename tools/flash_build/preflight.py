"""Finds in seconds what would stop a build after an hour."""

from __future__ import annotations

import re
import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path

from ...system import packages
from ...system.errors import UserError
from ...system.text import read_text
from ..doctor import remedies
from ..doctor.advice import amd_page
from ..doctor.faults import building, pytorch, toolchain, triton
from ..doctor.findings import ERROR, Fault, Finding, worst_first
from ..doctor.logs import sightings
from ..doctor.programs import ask
from ..doctor.snapshot import Snapshot
from .plan import SUBMODULES
from .request import COMPOSABLE_KERNEL, GIB, TRITON, Request

COMMON_PACKAGES = ("pip", "setuptools", "wheel", "packaging", "psutil", "einops")
BUILD_PACKAGES = {COMPOSABLE_KERNEL: ("ninja",), TRITON: ("setuptools-scm",)}
DISK_BYTES = {COMPOSABLE_KERNEL: 10 * GIB, TRITON: 2 * GIB}
GENERATOR = "example/ck_tile/01_fmha"
TRIAL_SECONDS = 120
# torch's headers include these, and the files that include torch come last in the build.
LIBRARY_HEADERS = ("thrust/complex.h", "hipblas/hipblas.h", "hipsparse/hipsparse.h", "hipsolver/hipsolver.h")
TRIAL_SOURCE = (
    "".join(f'#if !__has_include(<{name}>)\n#error "{name} not found"\n#endif\n' for name in LIBRARY_HEADERS)
    + "#include <cmath>\n#include <hip/hip_runtime.h>\n__global__ void trial(float* x) { x[threadIdx.x] = expf(*x); }\n"
)
APPEND_LINE = "import sys; print(chr(10) + sys.argv[2], file=open(sys.argv[1], chr(97)))"

NOT_ROCM = Fault(
    "build-torch-not-rocm",
    "torch is not a ROCm build",
    "The wheel is built against this Python's torch, and loads only with it.",
    "Run this with the Python that ComfyUI uses on the Radeon. If this is it, install the torch for that card.",
)
NO_PACKAGES = Fault(
    "build-packages",
    "Python lacks packages that the build needs",
    "It runs in this Python, beside torch.",
    "Install them.",
)
NO_GIT = Fault(
    "build-no-git",
    "git is not installed",
    "It fetches the source.",
    "Install it, and open a new terminal.",
    remedies.install_git,
)
NO_SPACE = Fault(
    "build-disk",
    "The disk is too full",
    "The source and its objects go there.",
    "Free some space, or use another --folder.",
)
OLD_SOURCE = Fault(
    "build-source-old",
    "This checkout is too old",
    "RDNA3 and RDNA4, aiter and the linker's response file all came after release 2.8.3.",
    "Update it, or leave out --source to build the pinned revision.",
)
LEFTOVERS = Fault(
    "build-leftovers",
    "This checkout holds files generated for another card",
    "flash-attention compiles every one that it finds in its build folder.",
    "Remove that folder.",
)
TRIAL_FAILED = Fault(
    "build-trial",
    "ROCm's compiler cannot compile a small kernel for this card",
    "This ROCm is incomplete, or older than the card.",
    ("Install the SDK that goes with torch.", amd_page),
    remedies.install_rocm,
)


def check_machine(request: Request, snapshot: Snapshot, free_disk: int) -> Iterator[Finding]:
    install_torch = remedies.install_radeon_torch(snapshot, request.archs[0] if request.archs else None)
    if snapshot.torch is None:
        yield pytorch.MISSING.found(snapshot, snapshot.python.executable, install_torch)
    elif snapshot.trials and snapshot.trials.torch_error:
        yield pytorch.BROKEN.found(snapshot, snapshot.trials.torch_error, install_torch)
    elif not snapshot.rocm:
        yield NOT_ROCM.found(snapshot, f"torch {snapshot.torch.version}", install_torch)
    if missing := [name for name in COMMON_PACKAGES + BUILD_PACKAGES[request.backend] if name not in snapshot.packages]:
        get_pip = [] if snapshot.python.pip or snapshot.python.uv else toolchain.NO_PIP.remedy(snapshot)
        yield NO_PACKAGES.found(snapshot, ", ".join(missing), [*get_pip, remedies.install(snapshot, *missing)])
    if "git" not in snapshot.programs:
        yield NO_GIT.found(snapshot)
    if free_disk < (needed := DISK_BYTES[request.backend]):
        yield NO_SPACE.found(
            snapshot, f"{free_disk / GIB:.1f} GiB free for {request.source}, of {needed // GIB} wanted"
        )
    if request.backend == TRITON:
        if not snapshot.tritons:  # aiter would then install one of its own choice.
            yield triton.MISSING.found(snapshot)
        return
    yield from toolchain.check_headers(snapshot)
    yield from building.blockers(snapshot, str(request.source))
    generator = request.source / SUBMODULES[COMPOSABLE_KERNEL] / GENERATOR
    if snapshot.python.path_file and generator not in map(Path, snapshot.python.search_path):
        append = (*snapshot.python.start, "-c", APPEND_LINE, snapshot.python.path_file, str(generator))
        yield building.GENERATOR_HIDDEN.found(snapshot, snapshot.python.path_file, [snapshot.shell.command(*append)])


def check_checkout(request: Request, snapshot: Snapshot) -> Iterator[Finding]:
    checkout = request.checkout
    if checkout is None:
        return
    if not (checkout / "flash_attn/flash_attn_interface.py").is_file():
        raise UserError(f"{checkout} is not a checkout of flash-attention. Name its top folder, or leave out --source.")
    setup = read_text(checkout / "setup.py")
    if request.backend == TRITON:
        if SUBMODULES[TRITON] not in setup:
            yield OLD_SOURCE.found(snapshot, "it does not use aiter")
        return
    allowed = re.search(r"allowed_archs = \[(.*?)\]", setup, re.DOTALL)
    if allowed and (unknown := [arch for arch in request.archs if arch not in allowed[1]]):
        yield OLD_SOURCE.found(snapshot, f"its setup.py does not allow {', '.join(unknown)}")
    if snapshot.windows and "32767" not in setup and not _setuptools_shortens_links():
        yield OLD_SOURCE.found(snapshot, "its last step would pass Windows' limit on a command's length")
    # Their names end in the start of a target's name, such as _gfx11.
    tags = {path.stem.rpartition("_")[2] for path in checkout.glob("build/fmha_*_gfx*.cpp")}
    if foreign := sorted(tag for tag in tags if not any(arch.startswith(tag) for arch in request.archs)):
        yield LEFTOVERS.found(snapshot, ", ".join(foreign), [snapshot.shell.remove_folder(str(checkout / "build"))])


def check_compiler(request: Request, snapshot: Snapshot, environment: Mapping[str, str]) -> list[Finding]:
    """Compiles one small kernel in the build's own environment."""
    sdk = snapshot.sdks[0]
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "trial.hip").write_text(TRIAL_SOURCE, encoding="ascii")
        flags = ["-std=c++20", *(f"--offload-arch={arch}" for arch in request.archs)]
        flags += [] if sdk.root == "/usr" else [f"-I{sdk.headers}"]
        # By relative names, since the temporary folder's path may hold spaces.
        answer = ask([str(sdk.hipcc), *flags, "-c", "trial.hip", "-o", "trial.o"], TRIAL_SECONDS, environment, folder)
    return [] if answer.ok else trial_findings(answer.text, snapshot)


def trial_findings(complaint: str, snapshot: Snapshot) -> list[Finding]:
    known = [replace(seen.fault.found(snapshot, seen.line), severity=ERROR) for seen in sightings([complaint])]
    return worst_first(known) or [TRIAL_FAILED.found(snapshot, "\n".join(complaint.splitlines()[:5]))]


def _setuptools_shortens_links() -> bool:
    folder = packages.module_path("setuptools")
    return folder is not None and packages.file_mentions(
        folder / "_distutils/compilers/C/msvc.py", "_wrap_link_command"
    )
