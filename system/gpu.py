"""Which GPU a torch device is."""

from __future__ import annotations

import functools
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .command import pack_command
from .errors import UserError
from .packages import OLDEST_TRITON, dotted, release
from .runtimes.hip import reported_arch

if TYPE_CHECKING:
    import torch

KIB = 1024
UNKNOWN = "unknown"
KFD_NODES = Path("/sys/class/kfd/kfd/topology/nodes")

# Family -> target -> KiB of shared memory that one program may use.
FAMILIES: dict[str, dict[str, int]] = {
    "rdna2": {f"gfx103{step}": 64 for step in range(7)},
    "rdna3": {f"gfx110{step}": 64 for step in range(4)},
    "rdna3_5": {f"gfx11{step}": 64 for step in (50, 51, 52, 53, 70, 71)},
    "rdna4": {"gfx1200": 64, "gfx1201": 64},
    "cdna": {"gfx90a": 64, "gfx942": 64, "gfx950": 160},
    "turing": {"sm75": 64},
    "ampere": {"sm80": 163, "sm86": 99, "sm87": 163},
    "ada": {"sm89": 99},
    "hopper": {"sm90": 227},
    "blackwell": {"sm100": 227, "sm103": 227, "sm110": 227},
    "rtx50": {"sm120": 99, "sm121": 99},
    UNKNOWN: {},
}
RADEON_FAMILIES = ("rdna2", "rdna3", "rdna3_5", "rdna4")
BLACKWELL_FAMILIES = ("blackwell", "rtx50")
FIRST_TRITON_WITHOUT_GFX10 = (3, 9)
FIRST_TRITON_WITH_GFX117 = (3, 9)  # 3.8 takes it for gfx110x, whose WMMA differs, and aborts.
WITHOUT_DOT_INSTRUCTIONS = ("gfx1010", "gfx1013")  # Triton 3.8 aborts on them, and 3.6 spills by the hundred.
_LEAST_SHARED_KIB = {"amd": 64, "nvidia": 48}
_AMD_ARCH = re.compile(r"gfx\d{2,3}[0-9a-f]")
_NVIDIA_ARCH = re.compile(r"sm_?(\d{2,3})[af]?")
# The first match counts, since a laptop's chip is smaller than the desktop one with its number.
_ARCH_BY_PRODUCT = {
    "gfx1201": r"RX 9070|R9[67]00",
    "gfx1200": r"RX 9060",
    "gfx1150": r"8[89]0M",
    "gfx1151": r"80[456]0S",
    "gfx1152": r"8[46]0M",
    "gfx1103": r"7[468]0M",
    "gfx1102": r"RX 7700S|RX 7[46][05]0|W7[456]00",
    "gfx1101": r"RX 7[78]00|W7700",
    "gfx1100": r"RX 7900|W7[89]00",
    "gfx1035": r"6[68]0M",
    "gfx1034": r"RX 6[345][05]0|W6[345]00",
    "gfx1032": r"RX 6[78]00S|RX 66[05]0|W6600",
    "gfx1031": r"RX 68[05]0M|RX 67[05]0",
    "gfx1030": r"RX 6[89][05]0|W6800",
    "gfx1012": r"RX 5[35]00|W5[35]00",
    "gfx1010": r"RX 5[67]00|W5700",
}


@dataclass(frozen=True)
class Gpu:
    vendor: str  # "nvidia", "amd", or "none" for the CPU
    name: str
    arch: str  # what Triton compiles for: "sm90", "gfx1100", "cpu", or "unknown"
    family: str  # names a file in kernels/configs
    shared_memory: int  # bytes that one program may use
    compute_units: int  # as the driver counts them: on RDNA, pairs of CUs
    integrated: bool = False
    zluda: bool = False
    real_arch: str = ""  # the silicon, where HSA_OVERRIDE_GFX_VERSION passes it off as `arch`

    @property
    def halves_fp32_sums(self) -> bool:
        """A GeForce multiplies at half rate if it sums in float32, and its workstation twin does not."""
        return self.arch in ("sm86", "sm89", "sm120") and ("GeForce" in self.name or self.name == self.arch)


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
            f"{arch!r} is not a GPU target. Name one like gfx1100 or sm89; `{pack_command('doctor')}` shows yours."
        )
    vendor = "amd" if target.startswith("gfx") else "nvidia"
    family = family_of(target)
    shared_kib = FAMILIES[family].get(target, _LEAST_SHARED_KIB[vendor])
    return Gpu(vendor, target, target, family, shared_kib * KIB, compute_units=32)


def card_refusal(gpu: Gpu) -> str | None:
    """Why the bundled kernels are not for this GPU, whatever the release of Triton; None if they are."""
    if arch := next((arch for arch in (gpu.real_arch, gpu.arch) if arch in WITHOUT_DOT_INSTRUCTIONS), None):
        return f"this card ({arch}) has no dot instructions, which the bundled kernels need. Use `sdpa`"
    if gpu.arch == UNKNOWN:
        return "this Radeon does not tell its target. Set TRITON_OVERRIDE_ARCH to it, such as gfx1030"
    return None


def private_triton_advice() -> str:
    return f"`{pack_command('private-triton')}` gives the kernels one of their own, and changes nothing else"


def triton_refusal(gpu: Gpu, triton_version: str) -> str | None:
    """Why this release of Triton compiles nothing at all for the GPU, and what to do; None if it does."""
    found = release(triton_version)
    if gpu.arch.startswith("gfx10") and found >= FIRST_TRITON_WITHOUT_GFX10:
        return f"Triton {triton_version} cannot compile for RDNA1 and RDNA2 cards. {private_triton_advice()}"
    if gpu.arch.startswith("gfx117") and found < FIRST_TRITON_WITH_GFX117:
        return (
            f"{gpu.arch} needs Triton 3.9 or later, and {triton_version} is installed. "
            f"`{pack_command('private-triton', '--release', '3.9')}` brings it, "
            "on Windows once triton-windows has that release"
        )
    if found < OLDEST_TRITON:
        oldest = dotted(OLDEST_TRITON)
        return f"it needs Triton {oldest} or later, and {triton_version} is installed. {private_triton_advice()}"
    return None


def arch_of_product(text: str) -> str | None:
    """The target of the Radeon that the text names, such as "gfx1201" for "AMD Radeon RX 9070 XT"."""
    plain = re.sub(r"\bRX\s*", "RX ", text.upper())
    if not re.search(r"RADEON|\bRX ", plain):  # GeForces have had names like 860M too.
        return None
    return next((arch for arch, names in _ARCH_BY_PRODUCT.items() if re.search(rf"\b({names})(?!\d)", plain)), None)


def override_fault(gpu: Gpu, value: str) -> str | None:
    """What is wrong with this TRITON_OVERRIDE_ARCH. The bundled kernels ignore it, but other users of Triton obey."""
    if not value.strip() or gpu.vendor != "amd" or gpu.arch in (UNKNOWN, _parse_arch(value)):
        return None
    return f"TRITON_OVERRIDE_ARCH is {value.strip()}, but {gpu.name} is {gpu.arch}. Set it to {gpu.arch}"


def detect(device: torch.device) -> Gpu:
    """The GPU behind this very device: an iGPU and a card in one machine each get their own answer."""
    if device.type != "cuda":
        return CPU
    import torch

    return _detect_index(torch.cuda.current_device() if device.index is None else device.index)


def every_device(first: torch.device) -> list[torch.device]:
    """`first`, and then the other GPUs."""
    import torch

    others = [torch.device("cuda", index) for index in range(torch.cuda.device_count() if first.type == "cuda" else 0)]
    return [first, *(device for device in others if device != first)]


def unlike_places(gpus: Sequence[Gpu]) -> list[int]:
    """The first GPU's place, and that of one of each other kind of card. Like cards share their stored state."""
    return [place for place, gpu in enumerate(gpus) if gpus.index(gpu) == place and not (place and gpu.integrated)]


@functools.cache
def _detect_index(index: int) -> Gpu:
    import torch

    return from_properties(torch.cuda.get_device_properties(index), torch.version.hip is not None, index)


def from_properties(properties: Any, hip: bool, index: int = 0) -> Gpu:
    """Read what `torch.cuda.get_device_properties` returned, in a ROCm build of torch or a CUDA one.

    A runtime loads only code for the target that it reports, so TRITON_OVERRIDE_ARCH counts only where none is.
    """
    name = properties.name.strip()
    zluda = name.endswith("[ZLUDA]")
    if zluda:
        gpu = _radeon(reported_arch(index) or arch_of_product(name))
    elif hip:
        gpu = _on_rocm(properties)
    else:
        gpu = named(f"sm{properties.major}{properties.minor}")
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


def _radeon(reported: str | None) -> Gpu:
    for text in (reported or "", os.environ.get("TRITON_OVERRIDE_ARCH", "")):
        if (arch := _parse_arch(text)) and arch.startswith("gfx"):
            return named(arch)
    return Gpu("amd", UNKNOWN, UNKNOWN, UNKNOWN, _LEAST_SHARED_KIB["amd"] * KIB, 1)


def _on_rocm(properties: Any) -> Gpu:
    # The runtime has already applied HSA_OVERRIDE_GFX_VERSION where it honours it (not on Windows), and loads
    # only code for the target that it reports. So the variable's own value is never the answer.
    gpu = _radeon(properties.gcnArchName)
    overridden = any(variable.startswith("HSA_OVERRIDE_GFX_VERSION") for variable in os.environ)
    real_arch = _silicon(properties) if overridden else None
    if real_arch is None or real_arch == gpu.arch:
        return gpu
    # Within a generation the instructions are the same. Across generations, the family's evidence does not hold.
    compatible = gpu.family == family_of(real_arch) or (gpu.family, family_of(real_arch)) == ("rdna3", "rdna3_5")
    compatible &= gpu.arch.startswith("gfx117") == real_arch.startswith("gfx117")
    return replace(gpu, real_arch=real_arch, family=gpu.family if compatible else UNKNOWN)


def _silicon(properties: Any) -> str | None:
    """The target that the Linux kernel driver lists for this device, which no variable can change."""
    address = [getattr(properties, f"pci_{part}_id", None) for part in ("domain", "bus", "device")]
    return next((arch for place, arch in kfd_targets() if place == address), None)


def kfd_targets() -> Iterator[tuple[list[int], str]]:
    """The PCI address and the target of each Radeon that the Linux kernel driver lists."""
    for path in KFD_NODES.glob("*/properties"):
        try:
            node = {key: int(value) for key, value in map(str.split, path.read_text("ascii").splitlines())}
        except (OSError, ValueError):
            continue
        location, version = node.get("location_id", 0), node.get("gfx_target_version", 0)
        if version:
            address = [node.get("domain", 0), location >> 8, (location >> 3) & 0x1F]
            yield address, f"gfx{version // 10000}{version // 100 % 100:x}{version % 100:x}"
