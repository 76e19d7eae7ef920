"""Sentences that depend on the card: the one that the log names, or else this machine's."""

from __future__ import annotations

import re
from collections.abc import Callable

from ...system import gpu, tritons
from . import rocm_lines
from .snapshot import Snapshot

Sentence = str | Callable[[Snapshot], str]
_BEFORE_AMPERE = re.compile(r"GTX|RTX 20\d0|Quadro|TITAN|Tesla|\b(MX ?\d+|T\d+|[PV]10\d|P40|GT \d+)\b")


def on_radeon(sentence: str) -> Sentence:
    """It is also said where the card is unknown, so it names its vendor."""
    return lambda snapshot: "" if snapshot.vendor == "nvidia" else sentence


def on_nvidia(sentence: str) -> Sentence:
    return lambda snapshot: "" if snapshot.vendor == "amd" else sentence


def _family(snapshot: Snapshot) -> str:
    """Only as far as advice differs: any GeForce from Ampere on counts as Ampere."""
    if snapshot.arch:
        return gpu.family_of(snapshot.arch)
    if snapshot.vendor == "nvidia" and _BEFORE_AMPERE.search(snapshot.card_name):
        return "turing"
    return "ampere" if snapshot.vendor == "nvidia" and "RTX" in snapshot.card_name else gpu.UNKNOWN


def quantised_backend(snapshot: Snapshot) -> str:
    """What to choose in SageAttention's place. auto_quantized is right on any card, since it skips what cannot run."""
    family = _family(snapshot)
    if family == "turing" or (snapshot.arch and gpu.card_refusal(gpu.named(snapshot.arch))):
        return "auto"
    # A backend that is chosen by name is launched even where it may freeze the card.
    at_risk = snapshot.arch and tritons.at_risk_from_int8(gpu.named(snapshot.arch))
    if family == gpu.UNKNOWN or at_risk:
        return "auto_quantized"
    return "sage_triton_int8" if family in ("ampere", "ada", "rtx50") else "sage_triton"


def exact_backend(snapshot: Snapshot) -> str:
    return "auto" if _family(snapshot) in ("turing", gpu.UNKNOWN) else "fa2_triton"


def with_backends(sentence: str) -> Sentence:
    """Fills in {quantised} and {exact}."""
    return lambda snapshot: sentence.format(quantised=quantised_backend(snapshot), exact=exact_backend(snapshot))


def amd_page(snapshot: Snapshot) -> str:
    """In place of a command, for a ROCm whose index we do not know."""
    return "" if rocm_lines.source_of(snapshot) else f"AMD's page has the steps for this ROCm: {rocm_lines.AMD_PAGE}"


def amd_page_if_newer(snapshot: Snapshot) -> str:
    return amd_page(snapshot) if rocm_lines.is_past_known(snapshot) and snapshot.vendor != "nvidia" else ""


OUR_SAGE = with_backends("Start ComfyUI without --use-sage-attention, and choose {quantised} in the selector.")
OUR_FLASH = with_backends("Start ComfyUI without --use-flash-attention, and choose {exact} in the selector.")
OUR_KITCHEN = with_backends("Start ComfyUI without --use-ck-attention, and choose {quantised} in the selector.")
