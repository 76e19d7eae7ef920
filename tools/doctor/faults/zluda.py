"""Faults of ZLUDA, and of the variable that names a Radeon to Triton."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from ....system.gpu import UNKNOWN, override_fault
from .. import remedies
from ..advice import with_backends
from ..findings import NOTE, WARNING, Fault, Finding, Sign
from ..snapshot import Snapshot

OVERRIDE = "TRITON_OVERRIDE_ARCH"

OUTSIDE = Fault(
    "zluda-outside",
    "This command runs outside ZLUDA",
    "torch sees the Radeon only in a process that ZLUDA has started, so the card could not be tried.",
    "Keep this torch. Start ComfyUI with its own script, and run the Attention Doctor node.",
    severity=NOTE,
)
NO_TARGET = Fault(
    "zluda-arch",
    "Triton does not know which Radeon is behind ZLUDA",
    f"ZLUDA passes the card off as an NVIDIA one, so {OVERRIDE} has to name it.",
    "Set it where ComfyUI starts. The HIP SDK's hipInfo shows the name as gcnArchName.",
)
WRONG_TARGET = Fault(
    "triton-wrong-target",
    f"{OVERRIDE} names another card",
    "Triton compiles for that one, and this card cannot load the result. A new torch would not change that.",
    "Set it to the card's own target, in the script that starts ComfyUI.",
    lambda snapshot: [snapshot.shell.set(OVERRIDE, snapshot.log.arch)] if snapshot.log.arch else [],
    tuple(
        Sign(words, on=lambda header: header.wrong_override)
        for words in ("no kernel image is available", "Triton Error [HIP]", "error: unsupported target: 'gfx")
    ),
)
NVIDIA_COMPILER = Fault(
    "zluda-nvidia-triton",
    "Triton takes the Radeon behind ZLUDA for an NVIDIA card",
    f"It chose its NVIDIA compiler, which refuses a Radeon's name in {OVERRIDE}. Only ZLUDA's own build of Triton "
    "knows better, and installing triton-windows, as some nodes do, replaces that build.",
    with_backends(
        "Keep the variable and this torch. The pack's kernels do not use that Triton: give them their own, start "
        "ComfyUI without --use-sage-attention or --use-flash-attention, and choose {quantised} in the selector. For "
        "other packages, install the Triton wheel that your ZLUDA install script names over triton-windows."
    ),
    remedies.private_triton,
    (Sign(f"{OVERRIDE} must have the form", on=lambda header: header.vendor != "nvidia" or not header.card),),
)
STRAY_TARGET = Fault(
    "triton-stray-target",
    f"{OVERRIDE} names no NVIDIA card",
    "It is left over from another card, and Triton refuses it.",
    "Remove it, here, in the script that starts ComfyUI and in the system's variables.",
    remedies.setting(OVERRIDE, None),
    (Sign(f"{OVERRIDE} must have the form", on=lambda header: header.vendor == "nvidia" and bool(header.card)),),
)
LIBRARIES = Fault(
    "zluda-libraries",
    "ZLUDA cannot run this operation",
    "An update of torch may have undone ZLUDA's patch, or the HIP SDK may lack rocBLAS's files for the card. If only "
    "one model fails, it may use an operation that ZLUDA does not have.",
    "Keep this torch. Run the patchzluda script of your install again, and check the card's rocBLAS files.",
    signs=(Sign("CUBLAS_STATUS_NOT_SUPPORTED", on=lambda header: header.zluda),),
)


def check(snapshot: Snapshot) -> Iterator[Finding]:
    gpu = snapshot.gpu
    if gpu and gpu.zluda and gpu.arch == UNKNOWN:
        arch = remedies.radeon_arch(snapshot)
        yield NO_TARGET.found(snapshot, gpu.name, [snapshot.shell.set(OVERRIDE, arch) if arch else "hipInfo"])
    elif gpu and (fault := override_fault(gpu, snapshot.environment.get(OVERRIDE, ""))):
        finding = WRONG_TARGET.found(snapshot, fault, [snapshot.shell.set(OVERRIDE, gpu.arch)])
        yield replace(finding, severity=WARNING)  # The pack's kernels ignore the variable.
