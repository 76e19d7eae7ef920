"""ROCm's clang, run for the device alone. hipcc would add nothing, and splits paths at spaces."""

from __future__ import annotations

import re
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from ....system.rocm_sdks import RocmSdk
from ...doctor import remedies
from ...doctor.advice import amd_page
from ...doctor.faults import toolchain
from ...doctor.findings import Fault, Finding
from ...doctor.programs import ask
from ...doctor.snapshot import Snapshot
from ..preflight import TRIAL_SECONDS, trial_findings

# flash-attention's, without the two that inline everything early. Those take clang 22 from 30 s to over 7 minutes.
OPTIONS = (
    *("-std=c++20", "-O3", "-w", "-fbracket-depth=1024", "-fgpu-flush-denormals-to-zero", "-fno-offload-uniform-block"),
    *("-mllvm", "--lsr-drop-solution=1", "-mllvm", "-enable-post-misched=0"),
)
TRIAL_HEADERS = ("cmath", "variant", "hip/hip_runtime.h", "hip/hip_fp16.h")
TRIAL_SOURCE = "".join(f"#include <{name}>\n" for name in TRIAL_HEADERS)
TRIAL_SOURCE += "__global__ void trial(float* x) { x[threadIdx.x] = expf(*x); }\n"

NO_CLANG = Fault(
    "build-no-clang",
    "ROCm's compiler or HIP's headers are missing",
    "The kernels are compiled with the clang of a ROCm SDK.",
    (
        "Install the SDK that goes with torch. For a ROCm in an unusual place, set ROCM_PATH to its top folder.",
        amd_page,
    ),
    remedies.install_rocm,
)
NO_CPP_HEADERS = Fault(
    "build-no-cpp-headers",
    "The headers of the C++ library are missing",
    "ROCm's clang takes them from the newest GCC here, or on Windows from Visual Studio.",
    "Install the C++ compiler. On Linux, if it is there already, add the libstdc++ headers of the newest GCC.",
    remedies.install_compiler,
)


def find(snapshot: Snapshot) -> RocmSdk | None:
    """Unlike the wheel, this can do with pip's core package."""
    return next((sdk for sdk in snapshot.sdks if sdk.clang and sdk.headers), None)


def missing_tools(snapshot: Snapshot) -> Iterator[Finding]:
    if find(snapshot) is None:
        yield NO_CLANG.found(snapshot, ", ".join(f"only {sdk.root}" for sdk in snapshot.sdks) or "no ROCm")
    if (tools := snapshot.windows_tools) and not (tools.msvc and tools.windows_sdk):
        yield toolchain.NO_MSVC.found(snapshot, "no Windows SDK" if tools.msvc else "no MSVC")


def compiling(sdk: RocmSdk, arch: str, stem: Path, options: Iterable[str] = ()) -> tuple[str, ...]:
    """From NAME.hip to the listing NAME.s."""
    places = [f"--rocm-path={sdk.root}", f"--hip-path={sdk.root}"]  # so that no variable mixes another ROCm in
    if version := re.match(r"\d+\.\d+", sdk.version or ""):  # Without a version file, clang takes HIP for ancient.
        places.append(f"--hip-version={version[0]}")
    if sdk.device_libraries:
        places.append(f"--rocm-device-lib-path={sdk.device_libraries}")
    if sdk.root != "/usr":  # There it would come before the C++ library's headers.
        places.append(f"-I{sdk.headers}")
    target = ["-x", "hip", f"--offload-arch={arch}", "--cuda-device-only"]
    return (_clang(sdk), *target, *places, *OPTIONS, *options, "-S", f"{stem}.hip", "-o", f"{stem}.s")


def linking(sdk: RocmSdk, arch: str, stem: Path) -> tuple[str, ...]:
    """From NAME.s to the code object NAME.hsaco."""
    return (_clang(sdk), "--target=amdgcn-amd-amdhsa", f"-mcpu={arch}", "-nogpulib", f"{stem}.s", "-o", f"{stem}.hsaco")


def trial(sdk: RocmSdk, archs: Iterable[str], snapshot: Snapshot, environment: Mapping[str, str]) -> list[Finding]:
    """Makes a code object of one small kernel for each card."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "trial.hip").write_text(TRIAL_SOURCE, encoding="ascii")
        for command in (make(sdk, arch, Path("trial")) for arch in archs for make in (compiling, linking)):
            if (answer := ask(command, TRIAL_SECONDS, environment, folder)).ok:
                continue
            if absent := re.search(
                r"'(cmath|variant|cstdlib|cstddef)' file not found|Could not find standard C.*", answer.text
            ):
                return [NO_CPP_HEADERS.found(snapshot, absent[0])]
            return trial_findings(answer.text, snapshot)
    return []


def _clang(sdk: RocmSdk) -> str:
    return str(sdk.clang).replace("clang-cl.exe", "clang.exe")
