"""The environment and the commands of a build. A pure function, so that a dry run shows what a real one does."""

from __future__ import annotations

import os
import re
import sysconfig
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from ...system import packages
from ...system.shell import Shell
from ..doctor.faults.radeon import shadowing_variables
from ..doctor.snapshot import Snapshot
from .request import COMPOSABLE_KERNEL, TRITON, Request

UPSTREAM = "https://github.com/Dao-AILab/flash-attention.git"
# Version 2.8.4 of 15 August 2026. No release has RDNA3, RDNA4 or the linker's response file yet.
PINNED_REVISION = "0251105a2fb19d2957484b7f023cd8c115286ced"
SUBMODULES = {COMPOSABLE_KERNEL: "csrc/composable_kernel", TRITON: "third_party/aiter"}


@dataclass(frozen=True)
class Step:
    title: str
    command: tuple[str, ...]


@dataclass(frozen=True)
class Plan:
    variables: Mapping[str, str | None]  # None removes one
    path: tuple[str, ...]  # goes before PATH
    vcvars: str | None  # comes before all of it
    steps: tuple[Step, ...]

    def environment(self, base: Mapping[str, str]) -> dict[str, str]:
        merged = {**base, **self.variables, "PATH": os.pathsep.join([*self.path, base.get("PATH", "")])}
        return {name: value for name, value in merged.items() if value is not None}

    def script(self, shell: Shell) -> list[str]:
        prompt = []
        if self.vcvars and shell.kind == "cmd":
            prompt = [f"call {shell.quote(self.vcvars)}"]
        elif self.vcvars:
            prompt = [f"# In the environment of {self.vcvars}"]
        settings = [shell.set(name, value) for name, value in self.variables.items()]
        return [
            *prompt,
            *settings,
            *([shell.prepend_path(self.path)] if self.path else []),
            *(shell.command(*step.command) for step in self.steps),
        ]


def make_plan(request: Request, snapshot: Snapshot) -> Plan:
    variables: dict[str, str | None] = {
        "BUILD_TARGET": "rocm",
        "FLASH_ATTENTION_FORCE_BUILD": "TRUE",  # and not a wheel from the network, which is for other cards
        "FLASH_ATTENTION_SKIP_CUDA_BUILD": "FALSE",
        "FLASH_ATTENTION_TRITON_AMD_ENABLE": "TRUE" if request.backend == TRITON else "FALSE",
        "PYTHONUTF8": "1",
        "PYTHONUNBUFFERED": "1",
    }
    scripts = (sysconfig.get_path("scripts"),)  # ninja is there, and the environment need not be activated
    if request.backend == TRITON:
        return Plan({**variables, **_triton_variables()}, scripts, None, _steps(request, snapshot))
    sdk, msvc = snapshot.sdks[0] if snapshot.sdks else None, snapshot.windows_tools and snapshot.windows_tools.msvc
    # MSVC's folder is first, so that link.exe is Microsoft's: flash-attention writes its response file for no other.
    path = [msvc.tools] if msvc else []
    if sdk and sdk.root != "/usr":
        path += [*([snapshot.shell.parent(sdk.clang)] if sdk.clang else []), snapshot.shell.join(sdk.root, "bin")]
    variables |= _composable_kernel_variables(request, snapshot)
    return Plan(variables, (*dict.fromkeys(path), *scripts), msvc.vcvars if msvc else None, _steps(request, snapshot))


def _composable_kernel_variables(request: Request, snapshot: Snapshot) -> dict[str, str | None]:
    torch = ".".join(map(str, packages.release(snapshot.torch.version))) if snapshot.torch else ""
    variables: dict[str, str | None] = {
        "GPU_ARCHS": ";".join(request.archs),
        "MAX_JOBS": str(request.jobs),
        "FLASH_ATTN_LOCAL_VERSION": ".".join(["ck", *request.archs, f"torch{torch}"]),  # The doctor reads this.
    }
    variables |= dict.fromkeys(shadowing_variables(snapshot))
    variables |= {name: None for name, value in snapshot.environment.items() if re.search(r"sccache\b", value)}
    if snapshot.sdks:
        sdk = snapshot.sdks[0]
        variables |= {"ROCM_HOME": sdk.root, "ROCM_PATH": sdk.root, "HIP_PATH": sdk.root}
        if sdk.device_libraries:  # With ROCM_PATH set, clang looks for them in the wrong place.
            variables["HIP_DEVICE_LIB_PATH"] = sdk.device_libraries
        if sdk.clang and snapshot.windows:
            variables["HIP_CLANG_PATH"] = snapshot.shell.parent(sdk.clang)
    if snapshot.windows:
        variables |= {"CC": "clang-cl", "CXX": "clang-cl", "DISTUTILS_USE_SDK": "1"}
    return variables


def _triton_variables() -> dict[str, str | None]:
    return {
        "ENABLE_CK": "0",
        "PREBUILD_KERNELS": "0",
        "AITER_TRITON_ONLY": "1",
        # Left alone, aiter's setup.py replaces the user's Triton, and flash-attention's installs aiter.
        "AITER_USE_SYSTEM_TRITON": "1",
        "PIP_DRY_RUN": "1",
        "PIP_NO_DEPS": "1",
    }


def fetching_steps(project: str, repository: str, revision: str, folder: Path) -> list[Step]:
    return [
        Step("Making the source folder", ("git", "init", "--quiet", str(folder))),
        Step(f"Fetching {project}", _git(folder, "fetch", "--depth", "1", repository, revision)),
        Step("Checking it out", _git(folder, "checkout", "--quiet", "--detach", revision)),
    ]


def _git(folder: Path, *arguments: str) -> tuple[str, ...]:
    return ("git", "-C", str(folder), "-c", "core.longpaths=true", *arguments)


def _steps(request: Request, snapshot: Snapshot) -> tuple[Step, ...]:
    source, submodule = request.source, SUBMODULES[request.backend]

    def wheel(project: Path) -> tuple[str, ...]:
        pip = (*snapshot.python.start, "-m", "pip", "wheel", "--verbose", "--no-build-isolation", "--no-deps")
        return (*pip, "--wheel-dir", str(request.output), str(project))

    steps = []
    if request.checkout is None:
        steps += [
            *fetching_steps("flash-attention", UPSTREAM, PINNED_REVISION, source),
            Step(f"Fetching {submodule}", _git(source, "submodule", "update", "--init", "--depth", "1", submodule)),
        ]
    # flash-attention first: its setup.py fetches the submodule of a user's checkout.
    steps.append(Step("Building flash-attention", wheel(source)))
    if request.backend == TRITON:
        steps.append(Step("Building aiter", wheel(source / submodule)))
    return tuple(steps)
