"""Faults of the attention packages: flash_attn and SageAttention."""

from __future__ import annotations

import re
from collections.abc import Iterator

from ....system import packages
from .. import remedies
from ..findings import NOTE, WARNING, Fault, Finding, Sign
from ..snapshot import FlashAttn, Snapshot

TRITON_SWITCH = "FLASH_ATTENTION_TRITON_AMD_ENABLE"
_OUR_SAGE = "Start ComfyUI without --use-sage-attention, and choose sage_triton in the selector."
_REPLACE_FLASH = (
    "On a Radeon, build it anew. On NVIDIA, remove it and install the wheel for this torch; fa2_triton needs none."
)

FLASH_OTHER_TORCH = Fault(
    "flash-other-torch",
    "flash_attn was built for another torch",
    "Its compiled part loads only with the torch release that it was built against.",
    _REPLACE_FLASH,
    remedies.replace_flash_attn,
    (Sign("flash_attn_2_cuda", r"undefined symbol|DLL load failed"),),
)
FLASH_OTHER_GPU = Fault(
    "flash-other-gpu",
    "flash_attn was built for another GPU",
    "It holds no code for this card.",
    _REPLACE_FLASH,
    remedies.replace_flash_attn,
    (Sign("FlashAttention only supports Ampere GPUs or newer"),),
)
FLASH_HIDDEN = Fault(
    "flash-ck-hidden",
    "A variable hides flash_attn's Composable Kernel build",
    f"With {TRITON_SWITCH}=TRUE, flash_attn uses its Triton kernels instead. Some launchers always set it.",
    "Remove it, here and in the script that starts ComfyUI.",
    remedies.setting(TRITON_SWITCH, None),
    severity=WARNING,
)
FLASH_NO_EXTENSION = Fault(
    "flash-no-extension",
    "flash_attn has no compiled part",
    "That is how its AMD Triton build comes, and older versions of it run only with this variable. On NVIDIA, the "
    "install is incomplete.",
    "On a Radeon, set it where ComfyUI starts. On NVIDIA, remove flash_attn.",
    lambda snapshot: (
        [snapshot.shell.set(TRITON_SWITCH, "TRUE")] if snapshot.rocm else remedies.replace_flash_attn(snapshot)
    ),
    (Sign("No module named 'flash_attn_2_cuda'"),),
)
FLASH_NO_AITER = Fault(
    "flash-no-aiter",
    "flash_attn's AMD Triton build lacks its kernels",
    "They are in AMD's aiter. The package of that name on PyPI is something else.",
    "Build both, and install the two wheels.",
    remedies.pack("build-ck", "--backend", "triton"),
    (Sign("No module named 'aiter'"), Sign("No module named 'aiter.ops")),
)
AITER_COMPILES = Fault(
    "aiter-compiles",
    "aiter tries to compile C++ on import",
    "On Linux it does so unless told that only its Triton kernels are wanted.",
    "Set this where ComfyUI starts.",
    remedies.setting("AITER_TRITON_ONLY", "1"),
    (Sign("'ck_tile/core.hpp' file not found"),),
)
SAGE_BINARY = Fault(
    "sage-other-build",
    "SageAttention was built for another torch or GPU",
    "The compiled kernels of version 2 load only with the torch, CUDA and cards that they were built for.",
    "Remove it, or install its wheel for this torch. " + _OUR_SAGE,
    lambda snapshot: [remedies.uninstall(snapshot, "sageattention")],
    (
        Sign("DLL load failed while importing _fused"),
        Sign("DLL load failed while importing _qattn"),
        Sign("undefined symbol", r"sageattention"),
        Sign("kernel is not available", r"SM\d+ kernel"),
        Sign("Unsupported CUDA architecture: sm"),
    ),
)
SAGE_MISSING = Fault(
    "sage-missing",
    "SageAttention, or the part of it that a node wants, is not installed",
    "A flag or a node asks for it. The package on PyPI is version 1, which lacks the kernels of version 2.",
    _OUR_SAGE,
    signs=(
        Sign("No module named 'sageattention'"),
        Sign("the `sageattention` package must be installed first"),
        Sign("cannot import name 'sageattn_"),
    ),
)
STOCK_SAGE = Fault(
    "sage-stock-tile",
    "The installed SageAttention is not made for a Radeon",
    "Its 128×64 tile can exceed shared memory, crash the compiler or overflow to a black image.",
    _OUR_SAGE + " sage_triton_32x16 is the tile that people patch in by hand.",
    severity=NOTE,
)
TILE_TOO_LARGE = Fault(
    "shared-memory",
    "A kernel's tile does not fit this GPU",
    "It needs more shared memory than the card has, as stock SageAttention does on a Radeon or an RTX 20.",
    _OUR_SAGE + " The pack's kernels step down to a tile that fits; the tuner finds the best.",
    remedies.pack("tune"),
    (Sign("out of resource: shared memory"),),
)
COMPILER_CRASH = Fault(
    "triton-compiler-crash",
    "Triton's compiler crashed on a kernel",
    "Stock SageAttention's four stages do this on a Radeon, and so can torch.compile around it.",
    _OUR_SAGE + " If it stays, bypass the node that compiles the model.",
    signs=(
        Sign("operation destroyed but still has uses"),
        Sign("PassManager::run failed"),
        Sign("LLVM ERROR:", r"LLVM ERROR: (?!out of memory)"),
        Sign("Assertion failed:", r"(?i)llvm|mlir"),
    ),
)
NO_FP8 = Fault(
    "triton-no-fp8",
    "A Triton kernel uses FP8, which this GPU lacks",
    "FP8 needs an RTX 40 or an RX 9000, or later.",
    "Use the model's fp8_e5m2 or fp16 weights, or bypass the node that compiles it.",
    signs=(Sign("fp8e4nv", "not supported"),),
)
BLACK_IMAGE = Fault(
    "black-image",
    "An image came out as NaN, which is saved as black",
    "Something overflowed: often SageAttention in fp16, otherwise the VAE.",
    "Run the model through the selector: its guard redoes a step that attention spoiled, or says that attention is not "
    "the cause. Then try ComfyUI's --fp32-vae.",
    signs=(Sign("invalid value encountered in cast"),),
)
DRIVER_CRASH = Fault(
    "driver-crash",
    "The GPU's driver crashed",
    "A kernel touched memory that was not its own, or ran past Windows' two-second limit. On a Radeon, SageAttention "
    "with another tile than 32×16 has done this.",
    "Update the driver. " + _OUR_SAGE + " The tuner tries each tile in a process of its own.",
    remedies.pack("tune"),
    (
        Sign("0xC0000005"),
        Sign("Windows fatal exception: access violation"),
        Sign("Memory access fault by GPU"),
        Sign("an illegal memory access was encountered"),
        Sign("the launch timed out and was terminated"),
    ),
)
FAILS = Fault(
    "backend-fails",
    "A backend failed its test call",
    "It raised an error, crashed, hung or gave a wrong result.",
    "Mend the errors above first. Until then choose auto in the selector, which passes it over. If it only ran out of "
    "time, allow more.",
    remedies.pack("doctor", "--time-limit", "600"),
)


def check(snapshot: Snapshot) -> Iterator[Finding]:
    if snapshot.flash and snapshot.torch and not (snapshot.trials and snapshot.trials.torch_error):
        yield from _check_flash(snapshot, snapshot.flash, snapshot.torch.version)
    if snapshot.stock_sage and snapshot.gpu and snapshot.gpu.vendor == "amd":
        yield STOCK_SAGE.found(snapshot, f"sageattention {snapshot.packages.get('sageattention', '')}")


def _check_flash(snapshot: Snapshot, flash: FlashAttn, torch: str) -> Iterator[Finding]:
    trials, gpu = snapshot.trials, snapshot.gpu
    if not flash.extension or not trials:
        return
    version = snapshot.packages.get("flash-attn", "")
    # Upstream's wheels and ours name their torch and their cards in the version.
    built_for = re.search(r"torch(\d+\.\d+)", version)
    archs = flash.archs or tuple(re.findall(r"gfx[\da]+", version))
    proof = trials.proof("flash_attn")
    if trials.flash_extension_error:
        other = built_for and packages.release(built_for[1]) != packages.release(torch)
        seen = f"flash_attn {version} with torch {torch}" if other else trials.flash_extension_error
        yield FLASH_OTHER_TORCH.found(snapshot, seen)
    elif gpu and archs and gpu.arch not in archs:
        yield FLASH_OTHER_GPU.found(snapshot, f"built for {', '.join(archs)}; this card is {gpu.arch}")
    elif proof and re.search(r"no kernel image|invalid device function", proof.detail):
        yield FLASH_OTHER_GPU.found(snapshot, proof.detail)
    elif snapshot.rocm and snapshot.environment.get(TRITON_SWITCH) == "TRUE":
        yield FLASH_HIDDEN.found(snapshot, flash.extension)
