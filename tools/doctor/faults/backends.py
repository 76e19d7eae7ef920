"""Faults of the attention packages, and of any backend's results."""

from __future__ import annotations

import re
from collections.abc import Iterator

from ....system import packages
from .. import remedies
from ..advice import OUR_FLASH, OUR_SAGE, on_nvidia, on_radeon, quantised_backend, with_backends
from ..findings import NOTE, WARNING, Fault, Finding, Sign
from ..snapshot import FlashAttn, Snapshot
from .pytorch import no_code_signs

TRITON_SWITCH = "FLASH_ATTENTION_TRITON_AMD_ENABLE"
_REPLACE_FLASH = (
    OUR_FLASH,
    on_radeon("To keep flash_attn on a Radeon, build it anew."),
    on_radeon("Or remove it, and add --kernels to that command: those take minutes, and outlast updates of torch."),
    on_nvidia("On NVIDIA, remove flash_attn, unless there is a wheel for this torch and card to install over it."),
)


def _patched_tile(snapshot: Snapshot) -> str:
    safe = quantised_backend(snapshot) == "sage_triton"
    return "sage_triton_32x16 is the tile that people patch in by hand." if safe else ""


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
    (Sign("FlashAttention only supports Ampere GPUs or newer"), *no_code_signs(under=("/flash_attn/",))),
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
    (
        on_radeon("That is how its AMD Triton build comes, and older versions of it run only with this variable."),
        on_nvidia("On NVIDIA, the install is incomplete."),
    ),
    (on_radeon("On a Radeon, set it where ComfyUI starts."), on_nvidia("On NVIDIA, remove flash_attn.")),
    lambda snapshot: (
        [snapshot.shell.set(TRITON_SWITCH, "TRUE")]
        if snapshot.vendor == "amd"
        else remedies.replace_flash_attn(snapshot)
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
FLASH_MISSING = Fault(
    "flash-missing",
    "flash_attn is not installed",
    "A flag or a node asks for it, and it has to be compiled for each torch.",
    (OUR_FLASH, "In a node, choose sdpa."),
    signs=(Sign("the `flash-attn` package must be installed first"), Sign("No module named 'flash_attn'")),
)
XFORMERS_BINARY = Fault(
    "xformers-other-build",
    "xformers does not fit this torch, GPU or call",
    "Mostly it was built for another torch or for older cards. It may also lack this dtype or head size.",
    "ComfyUI does not need it. Remove it. If a node does, install the one for this torch over it, with --no-deps.",
    lambda snapshot: [remedies.uninstall(snapshot, "xformers")],
    (
        Sign("No operator found for `memory_efficient_attention_forward`"),
        Sign("xFormers wasn't build with CUDA support"),
        Sign("xFormers can't load C++/CUDA extensions"),
        *no_code_signs(under=("/xformers/",)),
    ),
    WARNING,
)
SAGE_BINARY = Fault(
    "sage-other-build",
    "SageAttention was built for another torch or GPU",
    "The compiled kernels of version 2 load only with the torch, CUDA and cards that they were built for.",
    ("Remove it, or install its wheel for this torch over it.", OUR_SAGE),
    lambda snapshot: [remedies.uninstall(snapshot, "sageattention")],
    (
        Sign("DLL load failed while importing _fused"),
        Sign("DLL load failed while importing _qattn"),
        Sign("undefined symbol", r"sageattention"),
        Sign("kernel is not available", r"SM\d+ kernel"),
        Sign("Unsupported CUDA architecture: sm"),
        Sign("Error running sage attention", "no kernel image is available"),
        *no_code_signs(under=("/sageattention/",)),
    ),
    gives_way_to=("triton-wrong-target",),
)
SAGE_MISSING = Fault(
    "sage-missing",
    "SageAttention, or the part of it that a node wants, is not installed",
    "A flag or a node asks for it. The package on PyPI is version 1, which lacks the kernels of version 2.",
    (
        OUR_SAGE,
        "For a node that imports it, turn on the SageAttention switch in the Attention Pack panel and restart: the "
        "pack then answers to that name, once no such package is installed.",
    ),
    signs=(
        Sign("No module named 'sageattention'"),
        Sign("the `sageattention` package must be installed first"),
        Sign("cannot import name 'sageattn_"),
    ),
)
SAGE_PATCH = Fault(
    "sage-patch-needs-2",
    "KJNodes' Mem Eff Sage Attention Patch needs SageAttention 2",
    (
        "That node calls the compiled parts of version 2, which are missing or do not load. PyPI has only version 1.",
        on_radeon("Version 2 is not made for a Radeon."),
    ),
    with_backends("Bypass that node. Put the Attention Selector in its place, and choose {quantised}."),
    signs=(Sign("sageattention is not new enough version"),),
)
STOCK_SAGE = Fault(
    "sage-stock-tile",
    "The installed SageAttention is not made for a Radeon",
    "Its 128×64 tile can exceed shared memory, crash the compiler or overflow to a black image.",
    (OUR_SAGE, _patched_tile),
    severity=NOTE,
)
TILE_TOO_LARGE = Fault(
    "shared-memory",
    "A kernel's tile does not fit this GPU",
    "It needs more shared memory than the card has. SageAttention's tiles are fixed, and can be the cause.",
    (OUR_SAGE, "The pack's kernels step down to a tile that fits; the tuner finds the best."),
    remedies.pack("tune"),
    (Sign("out of resource: shared memory"),),
)
COMPILER_CRASH = Fault(
    "triton-compiler-crash",
    "Triton's compiler crashed on a kernel",
    (
        "Any package's kernel may be the one, or one of torch.compile.",
        on_radeon("Stock SageAttention does this on a Radeon."),
    ),
    (OUR_SAGE, "If it stays, bypass the node that compiles the model."),
    signs=(
        Sign("operation destroyed but still has uses"),
        Sign("PassManager::run failed"),
        Sign("LLVM ERROR:", r"LLVM ERROR: (?!out of memory)"),
        Sign("Assertion failed:", r"(?i)llvm|mlir"),
    ),
    gives_way_to=("triton-wrong-target", "triton-too-new"),
)
NO_FP8 = Fault(
    "triton-no-fp8",
    "A Triton kernel uses FP8, which this GPU lacks",
    (on_nvidia("On NVIDIA, FP8 needs an RTX 40 or later."), on_radeon("On a Radeon, it takes an RX 9000 or later.")),
    "Use the model's fp8_e5m2 or fp16 weights, or bypass the node that compiles it.",
    signs=(Sign("fp8e4nv", "not supported"),),
)
BLACK_IMAGE = Fault(
    "black-image",
    "An image came out as NaN, which is saved as black",
    "Something overflowed. It may be attention, often SageAttention in fp16, or else the VAE or the model.",
    "Run the model through the selector: its guard redoes a step that attention spoiled, or says that attention is not "
    "the cause. Then try ComfyUI's --fp32-vae.",
    signs=(Sign("invalid value encountered in cast"),),
)
FAILS = Fault(
    "backend-fails",
    "A backend failed its test call",
    "It raised an error, crashed or gave a wrong result.",
    "Mend the other faults in this report first. Until then choose auto in the selector, which passes it over.",
)
SET_ASIDE = Fault(
    "backend-set-aside",
    "The guard has set a backend aside",
    "It misbehaved in an earlier run, so other backends or tiles take those calls, and may be slower.",
    "If its cause is mended, or ComfyUI was only ended by force, press Bring back in the Attention panel or run this. "
    "The guard goes on checking it.",
    severity=WARNING,
)


def check(snapshot: Snapshot) -> Iterator[Finding]:
    if set_aside := snapshot.trials.set_aside if snapshot.trials else {}:
        restore = [command for name in set_aside for command in remedies.pack("tune", "--restore", name)(snapshot)]
        yield SET_ASIDE.found(snapshot, "\n".join(f"{name} {cause}" for name, cause in set_aside.items()), restore)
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
