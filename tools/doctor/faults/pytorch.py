"""Faults of torch, and of the driver beneath it."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from .. import remedies
from ..advice import amd_page_if_newer, on_radeon
from ..findings import NOTE, WARNING, Fault, Finding, Sign
from ..snapshot import Snapshot, Trials
from . import memory, zluda

DEVICE_FILTERS = ("HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES")
_NO_CODE_WORDS = (
    "no kernel image is available",
    "error: invalid device function",
    "error: invalid kernel file",
    "device kernel image is invalid",
    "cudaErrorNoKernelImageForDevice",
    "hipErrorInvalidKernelFile",
    "hipErrorInvalidImage",
)
_TRY_TORCH = "Run the doctor on that machine. It tries torch, and names a new one only if this one really fails."
# A log may be old, or another machine's. Only `check` has seen this torch fail, and only it names a new one.
_EXAMINE = remedies.pack("doctor")


def no_code_signs(**conditions: Any) -> tuple[Sign, ...]:
    """A runtime's ways to say that a kernel was not built for the card."""
    return tuple(Sign(words, **conditions) for words in _NO_CODE_WORDS)


MISSING = Fault(
    "torch-missing",
    "This Python has no torch",
    "Either torch was removed, or this is not the Python that ComfyUI runs on.",
    "Run the doctor with ComfyUI's Python: python_embeded\\python.exe in the portable build, the one in .venv for "
    "Desktop. If this is that Python, install the torch that the doctor names.",
    _EXAMINE,
    (Sign("No module named 'torch'"),),
)
BROKEN = Fault(
    "torch-broken",
    "torch does not import",
    "Its files are damaged or from two builds, or a library that it loads is missing.",
    (_TRY_TORCH, amd_page_if_newer),
    _EXAMINE,
    (
        Sign("Error loading", r"torch[\\/]+lib.*\.dll"),
        Sign("DLL load failed while importing _C", r"importing _C\b"),
    ),
    gives_way_to=("system-memory-full", "vc-runtime"),
)
TORCHVISION = Fault(
    "torchvision-mismatch",
    "torchvision was built for another torch",
    "One of the two was updated alone, often by another node's requirements.",
    "Keep torch, and install torchvision anew from the index that torch came from.",
    remedies.match_torchvision,
    (Sign("operator torchvision::nms does not exist"),),
)
CPU_BUILD = Fault(
    "torch-cpu",
    "torch is a build without GPU support",
    "A plain `pip install torch`, often from another node's requirements, brings the CPU build on Windows.",
    _TRY_TORCH,
    _EXAMINE,
    (Sign("Torch not compiled with CUDA enabled"),),
)
WRONG_VENDOR = Fault(
    "torch-wrong-vendor",
    "torch is built for another maker's GPU",
    "A CUDA build needs an NVIDIA card with its driver, and a ROCm build needs a Radeon.",
    "With ZLUDA, keep this torch, start ComfyUI with its own script and use the doctor's node. " + _TRY_TORCH,
    _EXAMINE,
    (Sign("Found no NVIDIA driver on your system"),),
)
NO_KERNELS = Fault(
    "no-kernels-for-gpu",
    "A package has no code for this GPU",
    (
        "It may be torch, or an extension such as flash_attn or SageAttention, that was built for other cards.",
        on_radeon("On a Ryzen, torch may also have picked the processor's graphics."),
    ),
    "If only some workflows fail, choose another backend. If all do, the doctor tells whether torch is at fault.",
    _EXAMINE,
    (*no_code_signs(), Sign("is not compatible with the current PyTorch installation")),
    gives_way_to=("triton-wrong-target", "sage-other-build", "flash-other-gpu", "xformers-other-build"),
)
NO_SDPA_KERNEL = Fault(
    "sdpa-no-kernel",
    "PyTorch was told to use an attention kernel that cannot take this call",
    "A node may have ruled out the slow kernel, on a card, a dtype or a mask that the fast ones lack. The warnings "
    "above this line give each kernel's reason.",
    "Choose another attention mode in the node that the traceback names, or bypass it.",
    signs=(Sign("No available kernel. Aborting execution"),),
    gives_way_to=("aotriton-off", "aotriton-missing"),
)
NO_ANSWER = Fault(
    "no-answer",
    "A step ran out of time",
    "That alone shows no fault: a first start behind a virus scanner, or a first compile, can take minutes. If it "
    "also happens with more time, the driver may hang.",
    "Allow more time, here or in the doctor's node.",
    severity=WARNING,
)
HIDDEN = Fault(
    "gpu-hidden",
    "A variable hides the GPU from torch",
    "It lists no device that exists.",
    "Remove it, here and in the script that starts ComfyUI.",
    lambda snapshot: [snapshot.shell.set(name, None) for name in DEVICE_FILTERS if name in snapshot.environment],
)
NO_ACCESS = Fault(
    "gpu-no-access",
    "This user may not use the GPU",
    "ROCm needs to open /dev/kfd, which belongs to the groups render and video.",
    "Join them, then log out and in again.",
    lambda snapshot: ['sudo usermod -aG render,video "$(id -un)"'],
    (Sign("/dev/kfd", "Permission denied"),),
)
DRIVER = Fault(
    "gpu-driver",
    "torch cannot reach the GPU",
    "The driver may be missing, busy or older than this torch needs, or this torch may not know the card.",
    "Close other programs that use the GPU, install the newest driver from AMD or NVIDIA, and restart. If that fails, "
    "check that this build of torch lists the card.",
    signs=(
        Sign("No HIP GPUs are available"),
        Sign("No CUDA GPUs are available"),
        Sign("The NVIDIA driver on your system is too old"),
        Sign("CUDA driver version is insufficient"),
    ),
)
NO_GPU = Fault(
    "no-gpu",
    "No AMD or NVIDIA GPU was found",
    "Neither torch nor the system lists one, so only PyTorch's own attention can run.",
    "If there is a card, install its driver. In a container, pass the GPU in.",
    severity=NOTE,
)
OTHER_RUNTIME = Fault(
    "torch-other-runtime",
    "torch runs on DirectML or on an Intel GPU",
    "The pack's kernels need a torch for CUDA or ROCm, so only PyTorch's own attention can run.",
    "Keep this torch. To try the kernels on a Radeon, install ComfyUI's portable build for AMD beside this one.",
    severity=NOTE,
)
INTEGRATED_FIRST = Fault(
    "integrated-gpu-first",
    "The processor's graphics come before the card",
    "ComfyUI takes the first GPU that torch lists.",
    "Set this where ComfyUI starts, or give ComfyUI that number with --cuda-device.",
    severity=WARNING,
)


def check(snapshot: Snapshot) -> Iterator[Finding]:
    trials = snapshot.trials
    if snapshot.torch is None:
        yield MISSING.found(snapshot, snapshot.python.executable, remedies.install_torch(snapshot))
    if snapshot.torch is None or trials is None:
        return
    if late := [*trials.unanswered, *(proof.name for proof in trials.proofs if proof.timed_out)]:
        more = "600" if trials.seconds < 600 else "3600"
        seen = f"{', '.join(late)}: no answer within {trials.seconds:g} s"
        yield NO_ANSWER.found(snapshot, seen, remedies.pack("doctor", "--time-limit", more)(snapshot))
    if not {"torch", "GPU"}.isdisjoint(trials.unanswered):
        return
    if snapshot.zluda and not trials.gpus:
        yield zluda.OUTSIDE.found(snapshot, trials.torch_error or trials.no_gpu_reason)
    elif trials.torch_error:
        yield from _why_no_import(snapshot, trials.torch_error)
    elif not trials.gpus:
        yield _why_no_gpu(snapshot, trials.no_gpu_reason)
    elif card := next((index for index, gpu in enumerate(trials.gpus) if not gpu.integrated), 0):
        command = snapshot.shell.set("HIP_VISIBLE_DEVICES" if snapshot.rocm else "CUDA_VISIBLE_DEVICES", str(card))
        yield INTEGRATED_FIRST.found(snapshot, f"{trials.gpus[0].name}, then {trials.gpus[card].name}", [command])
    elif trials.kernel_error:
        yield _why_no_kernel(snapshot, trials)


def _needs_new_torch(fault: Fault, snapshot: Snapshot, seen: str) -> Finding:
    fix = f"Close ComfyUI, and install the torch for this card. {amd_page_if_newer(snapshot)}".strip()
    if fault is WRONG_VENDOR and not snapshot.rocm:
        fix = f"If you use ZLUDA, keep this torch and use the doctor's node. Otherwise: {fix}"
    return replace(fault.found(snapshot, seen, remedies.install_torch(snapshot)), fix=fix)


def _why_no_import(snapshot: Snapshot, error: str) -> Iterator[Finding]:
    if memory.SYSTEM.shows_in(error):
        yield memory.SYSTEM.found(snapshot, error)
    elif snapshot.windows_tools and any(library.version is None for library in snapshot.windows_tools.runtime):
        fix = "Install the Visual C++ runtime first: torch cannot load without it. Then run the doctor again."
        yield replace(BROKEN.found(snapshot, error), fix=fix)
    else:
        yield _needs_new_torch(BROKEN, snapshot, error)


def _why_no_kernel(snapshot: Snapshot, trials: Trials) -> Finding:
    error = trials.kernel_error
    seen = f"torch on {trials.gpus[0].arch}: {error}"
    if "out of memory" in error or "ALLOC_FAILED" in error:
        return memory.GPU.found(snapshot, error.splitlines()[0])
    if snapshot.zluda:
        return zluda.LIBRARIES.found(snapshot, seen)
    if not NO_KERNELS.shows_in(error):
        return DRIVER.found(snapshot, seen)
    if overrides := [name for name in snapshot.environment if name.startswith("HSA_OVERRIDE") and not snapshot.windows]:
        finding = NO_KERNELS.found(snapshot, seen, [snapshot.shell.set(name, None) for name in overrides])
        return replace(finding, fix=f"{overrides[0]} passes the card off as another. Remove it, and try again.")
    return _needs_new_torch(NO_KERNELS, snapshot, seen)


def _why_no_gpu(snapshot: Snapshot, reason: str) -> Finding:
    torch = snapshot.torch
    assert torch is not None
    if not snapshot.adapters:
        return NO_GPU.found(snapshot)
    seen = f"torch {torch.version}, with {', '.join(adapter.name for adapter in snapshot.adapters)}"
    if not torch.cuda and not torch.hip:
        if "torch-directml" in snapshot.packages or "+xpu" in torch.version:
            return OTHER_RUNTIME.found(snapshot, seen)
        return _needs_new_torch(CPU_BUILD, snapshot, seen)
    if all(adapter.vendor != ("amd" if torch.hip else "nvidia") for adapter in snapshot.adapters):
        return _needs_new_torch(WRONG_VENDOR, snapshot, seen)
    if torch.hip and snapshot.kfd_denied:
        return NO_ACCESS.found(snapshot)
    filters = {name: value for name, value in snapshot.environment.items() if name in DEVICE_FILTERS and value != "0"}
    if filters:
        return HIDDEN.found(snapshot, ", ".join(f"{name}={value}" for name, value in filters.items()))
    return DRIVER.found(snapshot, f"{seen}: {reason}" if reason else seen)
