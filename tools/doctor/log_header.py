"""What a log says of the machine that wrote it."""

from __future__ import annotations

import re
from dataclasses import dataclass, replace

from ...system.gpu import arch_of_product

LONGEST_VALUE = 200
# Each fact: the words that start it in ComfyUI's log, its error report and ComfyUI-Zluda's log, and its own form.
_FACTS = {
    "torch": (("pytorch version: ", "**PyTorch Version:** "), r"(\d[\w.+]+)"),
    "card": (
        ("Device: cuda:0 ", "**Name:** cuda:0 ", "Detected GPU via Windows registry: ", "Using ZLUDA with device: "),
        r"(\w[\w ()\[\].-]*[\w)\]])",
    ),
    "radeon": (("RX ",), r"(\d{4}[MS]?)"),
    "geforce": (("RTX ",), r"(\d{4})"),
    "refused_arch": (("Unsupported CUDA architecture: ",), r"(sm\d+)"),
    "reported_arch": (("AMD arch: ",), r"(gfx[\da-f]+)"),
    "override": (("TRITON_OVERRIDE_ARCH",), r"(?:=| already set to: )(gfx[\da-f]+)"),
}


@dataclass(frozen=True)
class Header:
    torch: str = ""
    card: str = ""
    radeon: str = ""  # the number of one that is named anywhere, for logs with no header
    geforce: str = ""  # likewise
    reported_arch: str = ""
    refused_arch: str = ""  # by SageAttention
    override: str = ""  # TRITON_OVERRIDE_ARCH

    @property
    def zluda(self) -> bool:
        return "[ZLUDA]" in self.card

    @property
    def rocm(self) -> bool:
        return "+rocm" in self.torch or ("Radeon" in self.card and "+cu" not in self.torch and not self.zluda)

    @property
    def arch(self) -> str | None:
        return (self.rocm and self.reported_arch) or arch_of_product(self.card or f"RX {self.radeon}")

    @property
    def vendor(self) -> str | None:
        if self.zluda or self.rocm or self.arch or re.search("AMD|Radeon", self.card):
            return "amd"
        named = re.search("NVIDIA|RTX|GTX|Quadro|Tesla", self.name)
        return "nvidia" if named or "+cu" in self.torch or self.refused_arch else None

    @property
    def name(self) -> str:
        return self.card or (self.geforce and f"RTX {self.geforce}")

    @property
    def wrong_override(self) -> bool:
        return bool(self.override and self.arch and self.override != self.arch)

    def __str__(self) -> str:
        override = self.override and f"TRITON_OVERRIDE_ARCH={self.override}"
        return ", ".join(filter(None, [self.torch and f"torch {self.torch}", self.card, self.arch, override]))

    def updated(self, text: str, position: int) -> Header:
        """As of that place in a further piece of the log, which may hold several starts of ComfyUI.

        An error report puts its header after the error, so a fact that nothing before gives is looked for there.
        """
        found = {}
        for name, (starts, form) in _FACTS.items():
            before = max((text.rfind(words, 0, position), words) for words in starts)
            after = [] if getattr(self, name) else [(text.find(words, position), words) for words in starts]
            for start, words in (before, *after):
                if start >= 0 and (match := re.match(form, text[start + len(words) : start + LONGEST_VALUE])):
                    found[name] = match[1]
                    break
        return replace(self, **found)


NO_HEADER = Header()
