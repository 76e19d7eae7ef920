"""An optional backend whose module is not named as pip's package is, and may lie inside another."""

from __future__ import annotations

import torch

from ....system import packages
from ...outside import Outside, load


class OutsideModule(Outside):
    distribution: str  # pip's name

    def why_unavailable(self, device: torch.device) -> str | None:
        if not self.build():  # The module alone shows nothing: flash_attn 2.8 holds an early `cute`.
            return f"the {self.distribution} package is not installed"
        outer = load(self.package.partition(".")[0])
        return outer if isinstance(outer, str) else super().why_unavailable(device)

    def build(self) -> str:
        version = packages.installed_version(self.distribution)
        return f"{self.distribution} {version}" if version else ""
