"""Faults of ROCm and ZLUDA."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from ....system.gpu import UNKNOWN
from ....system.rocm_sdks import ROOT_VARIABLES
from .. import remedies
from ..findings import NOTE, WARNING, Fault, Finding, Sign
from ..snapshot import Snapshot
from .toolchain import NOT_FOUND

EXPERIMENTAL_AOTRITON = "TORCH_ROCM_AOTRITON_ENABLE_EXPERIMENTAL"

PLACEHOLDER = Fault(
    "rocm-placeholder",
    "The installed `rocm` package is not ROCm",
    "The packages of that name on PyPI are placeholders. The real ones come from AMD's own index.",
    "Replace it.",
    lambda snapshot: [
        remedies.uninstall(snapshot, *_rocm_packages(snapshot) or ["rocm"]),
        *remedies.install_rocm(snapshot),
    ],
    (Sign("No module named 'rocm_sdk'"),),
)
NO_SDK = Fault(
    "rocm-sdk-missing",
    "ROCm's headers, runtime or compiler were not found",
    "Triton on Windows compiles with ROCm's clang-cl, against HIP's headers. Older versions find neither "
    "by themselves; the pack shows them the way if they are installed.",
    "Install the SDK from the index that torch came from, and unpack it.",
    remedies.install_rocm,
    (
        Sign("hip/hip_runtime.h", rf"hip_runtime\.h['\"”]?:? ?(file )?({NOT_FOUND})|C1083.*hip_runtime\.h['\"”]"),
        Sign("cannot locate amdhip64.dll"),
        Sign("cannot locate libamdhip64.so"),
        Sign("ROCM_HOME environment variable is not set"),
    ),
)
SHADOWED = Fault(
    "rocm-shadowed",
    "Another ROCm shadows the one from pip",
    "Triton and compilers follow these variables to a different version than torch runs on.",
    "Remove them where ComfyUI starts, or uninstall the HIP SDK if nothing else needs it.",
    severity=WARNING,
)
OVERRIDE_IGNORED = Fault(
    "hsa-override-ignored",
    "HSA_OVERRIDE_GFX_VERSION does nothing on Windows",
    "Only ROCm for Linux reads it. Windows needs the torch that is built for the card.",
    "Remove it.",
    remedies.setting("HSA_OVERRIDE_GFX_VERSION", None),
    severity=NOTE,
)
ZLUDA_ARCH = Fault(
    "zluda-arch",
    "Triton does not know which Radeon is behind ZLUDA",
    "ZLUDA passes the card off as an NVIDIA one, so TRITON_OVERRIDE_ARCH has to name it.",
    "Set it where ComfyUI starts. The HIP SDK's hipInfo shows the name as gcnArchName.",
)
AOTRITON_OFF = Fault(
    "aotriton-off",
    "PyTorch's fast attention is switched off for this card",
    "Its AOTriton kernels count as experimental here, and SDPA falls back to a slow one that needs far more memory.",
    "Set this before Python starts, since PyTorch reads it once. A current ComfyUI sets it by itself.",
    remedies.setting(EXPERIMENTAL_AOTRITON, "1"),
    (Sign("AMD GPU is still experimental"),),
    WARNING,
)
AOTRITON_MISSING = Fault(
    "aotriton-missing",
    "PyTorch has no fast attention for this card",
    "This torch holds no AOTriton kernels for it, even where it says that it does.",
    "Choose auto or fa2_triton in the selector. The benchmark shows which is fastest here.",
    remedies.pack("bench"),
    (Sign("was not compiled for current AMD GPU architecture"),),
    NOTE,
)
DISTRIBUTED = Fault(
    "distributed-missing",
    "torch.distributed is missing from this torch",
    "ROCm has no RCCL on Windows. Packages that touch torch.distributed on import fail; the pack does not use it.",
    "If a package fails that way, update or remove it. A newer torch has more of torch.distributed.",
    signs=(
        Sign("module 'torch.distributed' has no attribute"),
        Sign("No module named 'torch._C._distributed_c10d'"),
        Sign("from 'torch.distributed'", "cannot import name"),
    ),
    severity=NOTE,
)
LINUX_TOOL = Fault(
    "rocm-linux-tool",
    "A package calls a ROCm tool that is not there",
    "amdsmi, rocminfo and rocm-smi exist only on Linux. Windows has hipInfo.",
    "Update or remove the package that the traceback names. The doctor shows the card's details without them.",
    remedies.pack("doctor"),
    (
        Sign("No module named 'amdsmi'"),
        Sign("rocminfo", r"not recognized|not found|Could not find|rocminfo failed"),
        Sign("rocm-smi", r"not recognized|not found"),
    ),
    WARNING,
)


def check(snapshot: Snapshot) -> Iterator[Finding]:
    gpu, trials, environment = snapshot.gpu, snapshot.trials, snapshot.environment
    if gpu and gpu.zluda and gpu.arch == UNKNOWN:
        arch = remedies.radeon_arch(snapshot)
        yield ZLUDA_ARCH.found(
            snapshot, gpu.name, [snapshot.shell.set("TRITON_OVERRIDE_ARCH", arch) if arch else "hipInfo"]
        )
    if not snapshot.rocm:
        return
    if (placeholders := _rocm_packages(snapshot)) and not snapshot.pip_sdk:
        yield PLACEHOLDER.found(snapshot, ", ".join(f"{name} {snapshot.packages[name]}" for name in placeholders))
    elif snapshot.windows and not (
        any(sdk.headers for sdk in snapshot.sdks) and any(sdk.clang for sdk in snapshot.sdks)
    ):
        yield NO_SDK.found(snapshot)
    if shadows := shadowing_variables(snapshot):
        seen = ", ".join(f"{name}={environment[name]}" for name in shadows)
        yield SHADOWED.found(snapshot, seen, [snapshot.shell.set(name, None) for name in shadows])
    if snapshot.windows and "HSA_OVERRIDE_GFX_VERSION" in environment:
        yield OVERRIDE_IGNORED.found(snapshot)
    if trials and trials.needs_experimental_aotriton:
        finding = AOTRITON_OFF.found(snapshot, f"sdpa_flash works only with {EXPERIMENTAL_AOTRITON}=1")
        # In a terminal the variable is unset for nearly everyone, and ComfyUI will set it.
        yield (
            finding if snapshot.in_comfyui or EXPERIMENTAL_AOTRITON in environment else replace(finding, severity=NOTE)
        )
    elif trials and gpu and (flash := trials.proof("sdpa_flash")) and not flash.works:
        yield AOTRITON_MISSING.found(snapshot, flash.detail)
    if trials and not trials.distributed:
        yield DISTRIBUTED.found(snapshot)


def shadowing_variables(snapshot: Snapshot) -> list[str]:
    named = {name: snapshot.environment.get(name) for name in ROOT_VARIABLES} if snapshot.pip_sdk else {}
    return [name for name, root in named.items() if root and "_rocm_sdk_" not in root]


def _rocm_packages(snapshot: Snapshot) -> list[str]:
    return [name for name in snapshot.packages if name == "rocm" or name.startswith("rocm-sdk")]
