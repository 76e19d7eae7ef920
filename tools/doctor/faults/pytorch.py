"""Faults of torch, and of the driver beneath it."""

from __future__ import annotations

from collections.abc import Iterator

from .. import remedies
from ..findings import NOTE, WARNING, Fault, Finding, Sign
from ..snapshot import Snapshot

DEVICE_FILTERS = ("HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES")
_REINSTALL = "Close ComfyUI, and install the torch for this card."

MISSING = Fault(
    "torch-missing",
    "This Python has no torch",
    "Either torch was removed, or this is not the Python that ComfyUI runs on.",
    "Run the doctor with ComfyUI's Python: python_embeded\\python.exe in the portable build, the one in .venv for "
    "Desktop. If this is that Python, install torch.",
    remedies.install_torch,
    (Sign("No module named 'torch'"),),
)
BROKEN = Fault(
    "torch-broken",
    "torch does not import",
    "Its files are damaged or from two builds, or a library that it loads is missing.",
    _REINSTALL,
    remedies.install_torch,
    (
        Sign("Error loading", r"torch[\\/]+lib.*\.dll"),
        Sign("DLL load failed while importing _C", r"importing _C\b"),
        Sign("operator torchvision::nms does not exist"),
    ),
)
CPU_BUILD = Fault(
    "torch-cpu",
    "torch is a build without GPU support",
    "A plain `pip install torch`, often from another node's requirements, brings the CPU build on Windows.",
    _REINSTALL,
    remedies.install_torch,
    (Sign("Torch not compiled with CUDA enabled"),),
)
WRONG_VENDOR = Fault(
    "torch-wrong-vendor",
    "torch is built for another maker's GPU",
    "A CUDA build needs an NVIDIA card with its driver, and a ROCm build needs a Radeon.",
    _REINSTALL + " With ZLUDA, use the doctor's node instead: the command runs outside ZLUDA.",
    remedies.install_torch,
    (Sign("Found no NVIDIA driver on your system"),),
)
NO_KERNELS = Fault(
    "no-kernels-for-gpu",
    "A package has no code for this GPU",
    "torch, or an extension such as flash_attn or SageAttention, was built for other cards. On a Ryzen, torch may "
    "also have picked the processor's graphics.",
    "If every workflow fails, install the torch for this card. If only one backend does, choose another.",
    remedies.install_torch,
    (
        Sign("no kernel image is available"),
        Sign("error: invalid device function"),
        Sign("error: Invalid device function"),
        Sign("error: invalid kernel file"),
        Sign("device kernel image is invalid"),
        Sign("is not compatible with the current PyTorch installation"),
    ),
)
FULL = Fault(
    "gpu-memory-full",
    "The GPU's memory is full",
    "Loaded models or other programs hold it, or an attention without a fused kernel asked for all its scores at once.",
    "Unload the models, close other programs that use the GPU, and try again. For large images, choose auto in the "
    "selector.",
    signs=(Sign("out of memory. Tried to allocate"), Sign("error: out of memory")),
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
    "The driver is missing or older than this torch needs, or this torch does not know the card.",
    "Install the newest driver from AMD or NVIDIA, and restart. If that fails, install the torch for this card.",
    remedies.install_torch,
    (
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
        yield MISSING.found(snapshot, snapshot.python.executable)
    elif trials is None:
        return
    elif trials.torch_error:
        yield BROKEN.found(snapshot, trials.torch_error)
    elif not trials.gpus:
        yield _why_no_gpu(snapshot, trials.no_gpu_reason)
    else:
        card = next((index for index, gpu in enumerate(trials.gpus) if not gpu.integrated), 0)
        if card:
            command = snapshot.shell.set("HIP_VISIBLE_DEVICES" if snapshot.rocm else "CUDA_VISIBLE_DEVICES", str(card))
            yield INTEGRATED_FIRST.found(snapshot, f"{trials.gpus[0].name}, then {trials.gpus[card].name}", [command])
        elif "out of memory" in trials.kernel_error or "ALLOC_FAILED" in trials.kernel_error:
            yield FULL.found(snapshot, trials.kernel_error.splitlines()[0])
        elif trials.kernel_error:
            yield NO_KERNELS.found(snapshot, f"torch on {trials.gpus[0].arch}: {trials.kernel_error}")


def _why_no_gpu(snapshot: Snapshot, reason: str) -> Finding:
    torch = snapshot.torch
    assert torch is not None
    if not snapshot.adapters:
        return NO_GPU.found(snapshot)
    seen = f"torch {torch.version}, with {', '.join(adapter.name for adapter in snapshot.adapters)}"
    if not torch.cuda and not torch.hip:
        return CPU_BUILD.found(snapshot, seen)
    if all(adapter.vendor != ("amd" if torch.hip else "nvidia") for adapter in snapshot.adapters):
        return WRONG_VENDOR.found(snapshot, seen)
    if torch.hip and snapshot.kfd_denied:
        return NO_ACCESS.found(snapshot)
    filters = {name: value for name, value in snapshot.environment.items() if name in DEVICE_FILTERS and value != "0"}
    if filters:
        return HIDDEN.found(snapshot, ", ".join(f"{name}={value}" for name, value in filters.items()))
    return DRIVER.found(snapshot, f"{seen}: {reason}" if reason else seen)
