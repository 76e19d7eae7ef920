"""The cards that the operating system lists, for the steps that run without torch."""

from __future__ import annotations

import contextlib
import sys

from . import packages
from .gpu import arch_of_product, kfd_targets

DISPLAY_ADAPTERS_KEY = r"SYSTEM\CurrentControlSet\Control\Class\{4d36e968-e325-11ce-bfc1-08002be10318}"
RDNA2_IN_PROCESSORS = ("gfx1033", "gfx1035", "gfx1036")


def radeons_in_use() -> list[str]:
    """The targets of the Radeons that this Python's torch would run on. A Ryzen's graphics count only alone."""
    torch, names = packages.torch_build(), [name for name, _ in display_adapters()]
    zluda = bool(torch and torch.cuda and names) and not any("NVIDIA" in name for name in names)
    if not (zluda or (torch and torch.hip)):
        return []
    targets = [*filter(None, map(arch_of_product, names)), *(arch for _, arch in kfd_targets())]
    return [arch for arch in targets if arch not in RDNA2_IN_PROCESSORS] or targets


def display_adapters() -> list[tuple[str, str]]:
    """The name and the driver's version of each, on Windows."""
    adapters: list[tuple[str, str]] = []
    if sys.platform == "win32":
        import winreg

        with contextlib.suppress(OSError), winreg.OpenKey(winreg.HKEY_LOCAL_MACHINE, DISPLAY_ADAPTERS_KEY) as root:
            for index in range(winreg.QueryInfoKey(root)[0]):
                with contextlib.suppress(OSError), winreg.OpenKey(root, winreg.EnumKey(root, index)) as key:
                    name, version = (winreg.QueryValueEx(key, field)[0] for field in ("DriverDesc", "DriverVersion"))
                    adapters.append((str(name), str(version)))
    return adapters
