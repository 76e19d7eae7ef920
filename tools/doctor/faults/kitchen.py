"""Faults of Comfy Kitchen, ComfyUI's own library of kernels."""

from __future__ import annotations

import re
from collections.abc import Iterator

from .. import remedies
from ..advice import OUR_KITCHEN, on_nvidia, on_radeon
from ..findings import NOTE, WARNING, Fault, Finding, Sign
from ..snapshot import UNAVAILABLE, Snapshot

_MATRIX_CORES = re.compile(r"gfx(1[12]\d\d|90a|9[45]\d)")

OUTDATED = Fault(
    "kitchen-outdated",
    "comfy-kitchen is missing, or older than this ComfyUI needs",
    "ComfyUI was updated without its requirements.",
    "Close ComfyUI, and update comfy-kitchen.",
    remedies.update_kitchen,
    (
        Sign("module 'comfy_kitchen' has no attribute"),
        Sign("No module named 'comfy_kitchen"),
        Sign("Failed to import comfy_kitchen", "cannot import name"),
        Sign("please update comfy_kitchen"),
    ),
    WARNING,
)
NO_ATTENTION = Fault(
    "kitchen-no-attention",
    "Comfy Kitchen's attention is not available",
    (
        "It needs a build with its compiled part.",
        on_nvidia("A GeForce must be an RTX 20 or later."),
        on_radeon("A Radeon must be an RX 7000 or later. Every visible GPU counts, so a Ryzen's can switch it off."),
    ),
    (
        OUR_KITCHEN,
        on_radeon("Beside a Ryzen's graphics, setting HIP_VISIBLE_DEVICES to the card's number may bring it back."),
    ),
    signs=(Sign("Comfy Kitchen attention is unavailable"), Sign("INT8 attention requires the comfy-kitchen")),
    severity=NOTE,
)
NO_BACKEND = Fault(
    "kitchen-no-backend",
    "Comfy Kitchen has no kernel for a quantised weight",
    "The model's format may be newer than this comfy-kitchen, or not made for this GPU. Attention is not the cause.",
    "Update ComfyUI and comfy-kitchen. If it stays, use another format of the model.",
    remedies.update_kitchen,
    (Sign("No backend can handle '"),),
)
OLD_TORCH = Fault(
    "kitchen-torch-old",
    "comfy-kitchen does not load on this torch",
    "From version 0.2.28 it needs torch 2.7 or later, and ComfyUI does not start without it.",
    "If the card has no newer torch, go back to a ComfyUI from before August 2026. Otherwise take a current build of "
    "ComfyUI, which brings one.",
    signs=(Sign("Parameter kernel_size has unsupported type list[int]"),),
)


def check(snapshot: Snapshot) -> Iterator[Finding]:
    installed, wanted, trials = snapshot.packages.get("comfy-kitchen"), snapshot.kitchen_wanted, snapshot.trials
    if installed and wanted and _numbers(installed) < _numbers(wanted):
        yield OUTDATED.found(snapshot, f"comfy-kitchen {installed}; ComfyUI's requirements.txt names {wanted}")
    if not (installed and snapshot.rocm and trials and (proof := trials.proof("comfy_kitchen"))):
        return
    plain = [gpu for gpu in trials.gpus if not _MATRIX_CORES.fullmatch(gpu.arch)]
    if proof.status == UNAVAILABLE and plain and trials.gpus[0] not in plain:
        # The first that torch sees keeps the number that it has in the user's own list.
        card = snapshot.environment.get("HIP_VISIBLE_DEVICES", "0").partition(",")[0]
        only_card = snapshot.shell.set("HIP_VISIBLE_DEVICES", card)
        yield NO_ATTENTION.found(snapshot, f"{plain[0].name} has no matrix cores", [only_card])


def _numbers(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)[:3]]
