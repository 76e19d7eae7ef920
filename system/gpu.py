"""Which GPU a torch device is."""

from __future__ import annotations

import functools
import os
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .errors import UserError
from .packages import release

if TYPE_CHECKING:
    import torch

KIB = 1024
UNKNOWN = "unknown"
KFD_NODES = Path("/sys/class/kfd/kfd/topology/nodes")

# Family -> target -> KiB of shared memory that one program may use.
FAMILIES: dict[str, dict[str, int]] = {
    "rdna2": {f"gfx103{step}": 64 for step in range(7)},
    "rdna3": {f"gfx110{step}": 64 for step in range(4)},
    "rdna3_5": {f"gfx115{step}": 64 for step in range(4)},
    "rdna4": {"gfx1200": 64, "gfx1201": 64},
    "cdna": {"gfx90a": 64, "gfx942": 64, "gfx950": 160},
    "turing": {"sm75": 64},
    "ampere": {"sm80": 163, "sm86": 99, "sm87": 163},
    "ada": {"sm89": 99},
    "hopper": {"sm90": 227},
    "blackwell": {"sm100": 227, "sm103": 227, "sm110": 227, "sm120": 99, "sm121": 99},
    UNKNOWN: {},
}
RADEON_FAMILIES = ("rdna2", "rdna3", "rdna3_5", "rdna4")
FIRST_TRITON_WITHOUT_GFX10 = (3, 9)
_LEAST_SHARED_KIB = {"amd": 64, "nvidia": 48}
_AMD_ARCH = re.compile(r"gfx\d{2,3}[0-9a-f]")
_NVIDIA_ARCH = re.compile(r"sm_?(\d{2,3})[af]?")
# ZLUDA hides the target, so without TRITON_OVERRIDE_ARCH the product name is all there is.
_FAMILY_BY_PRODUCT = {
    "rdna2": r"\b(RX 6\d{3}|W6\d00|6[168]0M)",
    "rdna3": r"\b(RX 7\d{3}|W7\d00|7[468]0M)",
    "rdna3_5": r"\b(8[4689]0M|80[456]0S)",
    "rdna4": r"\b(RX 90\d0|R9\d00)",
}


@dataclass(frozen=True)
class Gpu:
    vendor: str  # "nvidia", "amd", or "none" for the CPU
    name: str
    arch: str  # what Triton compiles for: "sm90", "gfx1100", "cpu", or "unknown" under ZLUDA
    family: str  # names a file in kernels/configs
    shared_memory: int  # bytes that one program may use
    compute_units: int  # as the driver counts them: on RDNA, pairs of CUs
    integrated: bool = False
    zluda: bool = False
    real_arch: str = ""  # the silicon, where HSA_OVERRIDE_GFX_VERSION passes it off as `arch`


CPU = Gpu("none", "CPU", "cpu", UNKNOWN, 64 * KIB, 1)


def family_of(arch: str) -> str:
    if arch.startswith("sm") and int(arch[2:]) < 75:  # Triton treats these as it does Turing.
        return "turing"
    return next((family for family, targets in FAMILIES.items() if arch in targets), UNKNOWN)


def named(arch: str) -> Gpu:
    """A card that need not be here, from a name such as "gfx1100", "gfx90a:xnack-" or "sm_86"."""
    target = _parse_arch(arch)
    if target is None:
        raise UserError(
            f"{arch!r} is not a GPU target. Name one like gfx1100 or sm89; `attention-pack doctor` shows yours."
        )
    vendor = "amd" if target.startswith("gfx") else "nvidia"
    family = family_of(target)
    shared_kib = FAMILIES[family].get(target, _LEAST_SHARED_KIB[vendor])
    return Gpu(vendor, target, target, family, shared_kib * KIB, compute_units=32)


def triton_refusal(gpu: Gpu, triton_version: str) -> str | None:
    """Why this release of Triton compiles nothing at all for the GPU, and what to do; None if it does."""
    if (gpu.family == "rdna2" or gpu.arch.startswith("gfx10")) and release(
        triton_version
    ) >= FIRST_TRITON_WITHOUT_GFX10:
        return (
            f"Triton {triton_version} cannot compile for RDNA1 and RDNA2 cards. "
            "Use Triton 3.6 to 3.8, with the torch that goes with it (2.10 to 2.14)"
        )
    return None


def detect(device: torch.device) -> Gpu:
    """The GPU behind this very device: an iGPU and a card in one machine each get their own answer."""
    if device.type != "cuda":
        return CPU
    import torch

    return _detect_index(torch.cuda.current_device() if device.index is None else device.index)


@functools.cache
def _detect_index(index: int) -> Gpu:
    import torch

    return from_properties(torch.cuda.get_device_properties(index), hip=torch.version.hip is not None)


def from_properties(properties: Any, hip: bool) -> Gpu:
    """Read what `torch.cuda.get_device_properties` returned, in a ROCm build of torch or a CUDA one."""
    name = properties.name.strip()
    zluda = name.endswith("[ZLUDA]")
    if zluda:
        gpu = _behind_zluda(name)
    elif hip:
        gpu = _on_rocm(properties)
    else:
        gpu = named(_triton_override("sm") or f"sm{properties.major}{properties.minor}")
        gpu = replace(gpu, shared_memory=getattr(properties, "shared_memory_per_block_optin", 0) or gpu.shared_memory)
    return replace(
        gpu,
        name=name,
        compute_units=properties.multi_processor_count,
        integrated=bool(getattr(properties, "is_integrated", False)),
        zluda=zluda,
    )


def _parse_arch(text: str) -> str | None:
    bare = text.strip().lower().partition(":")[0]  # Features follow colons: "gfx90a:sramecc+:xnack-".
    if match := _NVIDIA_ARCH.fullmatch(bare):
        return f"sm{match[1]}"
    return bare if _AMD_ARCH.fullmatch(bare) else None


def _triton_override(prefix: str) -> str | None:
    arch = _parse_arch(os.environ.get("TRITON_OVERRIDE_ARCH", ""))
    return arch if arch and arch.startswith(prefix) else None


def _unnamed_radeon(family: str) -> Gpu:
    return Gpu("amd", UNKNOWN, UNKNOWN, family, _LEAST_SHARED_KIB["amd"] * KIB, 1)


def _behind_zluda(name: str) -> Gpu:
    if arch := _triton_override("gfx"):
        return named(arch)
    families = (family for family, pattern in _FAMILY_BY_PRODUCT.items() if re.search(pattern, name, re.IGNORECASE))
    return _unnamed_radeon(next(families, UNKNOWN))


def _on_rocm(properties: Any) -> Gpu:
    # The runtime has already applied HSA_OVERRIDE_GFX_VERSION where it honours it (not on Windows), and loads
    # only code for the target that it reports. So the variable's own value is never the answer.
    arch = _triton_override("gfx") or _parse_arch(properties.gcnArchName)
    if arch is None:
        return _unnamed_radeon(UNKNOWN)
    gpu = named(arch)
    overridden = any(variable.startswith("HSA_OVERRIDE_GFX_VERSION") for variable in os.environ)
    real_arch = _silicon(properties) if overridden else None
    if real_arch in (None, arch):
        return gpu
    # Within a generation the instructions are the same. Across generations, the family's evidence does not hold.
    compatible = gpu.family == family_of(real_arch) or (gpu.family, family_of(real_arch)) == ("rdna3", "rdna3_5")
    return replace(gpu, real_arch=real_arch, family=gpu.family if compatible else UNKNOWN)


def _silicon(properties: Any) -> str | None:
    """The target that the Linux kernel driver lists for this device, which no variable can change."""
    address = [getattr(properties, f"pci_{part}_id", None) for part in ("domain", "bus", "device")]
    for path in KFD_NODES.glob("*/properties"):
        try:
            node = {key: int(value) for key, value in map(str.split, path.read_text("ascii").splitlines())}
        except (OSError, ValueError):
            continue
        location, version = node.get("location_id", 0), node.get("gfx_target_version", 0)
        if version and [node.get("domain", 0), location >> 8, (location >> 3) & 0x1F] == address:
            return f"gfx{version // 10000}{version // 100 % 100:x}{version % 100:x}"
    return None
