"""Faults of ROCm."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from ....system.rocm_sdks import ROOT_VARIABLES
from .. import remedies
from ..advice import amd_page, on_radeon, with_backends
from ..findings import NOTE, WARNING, Fault, Finding, Sign
from ..snapshot import Snapshot
from .toolchain import NOT_FOUND, for_compiler_users

EXPERIMENTAL_AOTRITON = "TORCH_ROCM_AOTRITON_ENABLE_EXPERIMENTAL"
_IN_SDPA = (":(attention_pytorch|pytorch_attention|scaled_dot_product_attention)$",)

PLACEHOLDER = Fault(
    "rocm-placeholder",
    "The installed `rocm` package is not ROCm",
    "The packages of that name on PyPI are placeholders. The real ones come from AMD's own index.",
    ("Replace it, or remove it if torch does not need ROCm from pip.", amd_page),
    lambda snapshot: (
        remedies.install_rocm(snapshot)
        or ([] if snapshot.pip_sdk else [remedies.uninstall(snapshot, *_rocm_packages(snapshot) or ["rocm"])])
    ),
    (Sign("No module named 'rocm_sdk'"),),
)
NO_SDK = Fault(
    "rocm-sdk-missing",
    "ROCm's headers, runtime or compiler were not found",
    "On Windows, Triton's own launcher is compiled with ROCm's clang-cl, against HIP's headers. The pack's kernels "
    "need neither.",
    ("Install the SDK from the index that torch came from, and unpack it.", amd_page),
    remedies.install_rocm,
    (
        Sign("hip/hip_runtime.h", rf"hip_runtime\.h['\"”]?:? ?(file )?({NOT_FOUND})|C1083.*hip_runtime\.h['\"”]"),
        Sign("cannot locate amdhip64.dll"),
        Sign("cannot locate libamdhip64.so"),
        Sign("Failed to find ROCm/HIP"),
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
    "Choose auto in the selector. The benchmark shows which is fastest here.",
    remedies.pack("bench"),
    (Sign("was not compiled for current AMD GPU architecture"),),
    NOTE,
)
SDPA_KERNELS = Fault(
    "sdpa-kernels-missing",
    "PyTorch's attention kernels for this card are missing",
    "AMD's torch keeps them in a wheel for the card's family, which an install can lack. In some builds they do not "
    "load even with it. The rest of torch works.",
    with_backends(
        "Keep this torch. Add that wheel at torch's own version, from the index that torch came from: amd-torch-device-"
        "gfx11 for RDNA3 (in later builds -gfx110x or -gfx115x), or -gfx12-0 for RDNA4. Or choose {exact} in the "
        "selector, and start ComfyUI with --use-quad-cross-attention for the rest."
    ),
    remedies.add_device_wheels,
    (
        Sign("hipErrorInvalidValue", under=_IN_SDPA),
        Sign("HIP error: invalid argument", under=_IN_SDPA),
        Sign("CUDA error: invalid argument", under=_IN_SDPA, on=lambda header: header.rocm),
    ),
)
INVALID_VALUE = Fault(
    "hip-invalid-value",
    "ROCm refused an operation",
    "This error has several causes, and can show one operation late. It may be PyTorch's attention lacking its kernels "
    "for this card, or a failed copy of weights to the GPU.",
    "Run the doctor, which tries each attention kernel alone. If they work, update the driver, and try ComfyUI's "
    "--disable-pinned-memory.",
    remedies.pack("doctor"),
    (
        Sign("hipErrorInvalidValue"),
        Sign("HIP error: invalid argument"),
        Sign("CUDA error: invalid argument", on=lambda header: header.rocm),
    ),
    gives_way_to=(SDPA_KERNELS.id,),
)
ROCBLAS = Fault(
    "rocblas-no-kernels",
    "rocBLAS has no kernels for the GPU that it was given",
    "If the line names the processor's graphics, such as gfx1036 or gfx90c, they were taken for the card. Otherwise "
    "this ROCm lacks the card.",
    "For the first, set HIP_VISIBLE_DEVICES to the card's number, mostly 1, where ComfyUI starts. For the second, add "
    "rocBLAS's library for that target.",
    signs=(Sign("rocBLAS error: Cannot read", "TensileLibrary"),),
)
DISTRIBUTED = Fault(
    "distributed-missing",
    "torch.distributed is missing from this torch",
    (
        on_radeon("ROCm has no RCCL on Windows."),
        "Packages that touch torch.distributed on import fail; the pack does not use it.",
    ),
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
    if not snapshot.rocm:
        return
    if (placeholders := _rocm_packages(snapshot)) and not snapshot.pip_sdk:
        yield PLACEHOLDER.found(snapshot, ", ".join(f"{name} {snapshot.packages[name]}" for name in placeholders))
    elif snapshot.windows and not (
        any(sdk.headers for sdk in snapshot.sdks) and any(sdk.clang for sdk in snapshot.sdks)
    ):
        yield from for_compiler_users(snapshot, [NO_SDK.found(snapshot)])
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
    elif trials and gpu and (flash := trials.proof("sdpa_flash")) and not (flash.works or flash.timed_out):
        yield (SDPA_KERNELS if INVALID_VALUE.shows_in(flash.detail) else AOTRITON_MISSING).found(snapshot, flash.detail)
    if trials and not trials.distributed:
        yield DISTRIBUTED.found(snapshot)


def shadowing_variables(snapshot: Snapshot) -> list[str]:
    named = {name: snapshot.environment.get(name) for name in ROOT_VARIABLES} if snapshot.pip_sdk else {}
    return [name for name, root in named.items() if root and "_rocm_sdk_" not in root]


def _rocm_packages(snapshot: Snapshot) -> list[str]:
    return [name for name in snapshot.packages if name == "rocm" or name.startswith("rocm-sdk")]
