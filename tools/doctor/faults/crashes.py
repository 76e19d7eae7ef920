"""Crashes and errors that name no cause. The stack, where there is one, says whose they were."""

from __future__ import annotations

from .. import remedies
from ..advice import OUR_SAGE, on_radeon
from ..findings import Fault, Sign


def _bad_memory_access(*under: str) -> tuple[Sign, ...]:
    return (
        Sign("Windows fatal exception: access violation", under=under),
        Sign("Fatal Python error: Segmentation fault", under=under),
    )


WEIGHTS = Fault(
    "crash-loading-weights",
    "ComfyUI crashed while loading weights",
    "It was reading a model's file, so neither the GPU nor attention is the cause. On Windows, large files that are "
    "mapped into memory have done this; a small page file or a damaged download may too.",
    "Let Windows manage the page file's size. Start ComfyUI without --disable-dynamic-vram; if it stays, try "
    "--disable-mmap, and check the file's hash.",
    signs=_bad_memory_access(":(load_torch_file|load_safetensors|load_model_weights|load_file)$"),
)
DRIVER = Fault(
    "driver-crash",
    "A kernel crashed on the GPU",
    (
        "It may have touched memory that was not its own, or run past Windows' two-second limit.",
        on_radeon("On a Radeon, SageAttention with another tile than 32×16 has done this."),
        "An unstable clock or driver can be the cause too.",
    ),
    ("Update the driver.", OUR_SAGE, "The tuner tries each tile in a process of its own."),
    remedies.pack("tune"),
    (
        *_bad_memory_access("/(sageattention|flash_attn|triton)/"),
        Sign("Memory access fault by GPU"),
        Sign("an illegal memory access was encountered"),
        Sign("the launch timed out and was terminated"),
    ),
)
PROCESS = Fault(
    "process-crash",
    "ComfyUI crashed in native code",
    "The log does not show why. It may be the GPU's driver, a compiled package, or the loading of a large model.",
    "See which node was running: the first lines of the stack, if there is one, name it. The doctor tries torch and "
    "each backend alone.",
    remedies.pack("doctor"),
    (*_bad_memory_access(), Sign("0xC0000005"), Sign("0xc0000005"), Sign("exit code 3221225477")),
    gives_way_to=(WEIGHTS.id, DRIVER.id),
)
GPU_ERROR = Fault(
    "gpu-error",
    "The GPU reported an error",
    "This line ends every such error, whatever its cause. It is a hint for torch's developers: compile nothing.",
    "The cause is a few lines above, after `CUDA error:` or `HIP error:`. Give the doctor the whole log, or run it on "
    "that machine.",
    remedies.pack("doctor"),
    (Sign("Compile with `TORCH_USE_CUDA_DSA`"), Sign("Compile with `TORCH_USE_HIP_DSA`")),
    gives_way_to=(
        *("no-kernels-for-gpu", "gpu-driver", "gpu-memory-full"),
        *("hip-invalid-value", "zluda-libraries", DRIVER.id),
    ),
)
