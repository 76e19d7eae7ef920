"""The graphics cards that the operating system sees, whatever torch makes of them."""

from __future__ import annotations

import json
import platform
import re
from dataclasses import dataclass
from pathlib import Path

from ...system.gpu import arch_of_product
from .programs import ask

PCI_VENDORS = {"1002": "amd", "10de": "nvidia"}
NVIDIA_SMI = "nvidia-smi"
DISPLAY_OR_ACCELERATOR = ("0x03", "0x12")
WINDOWS_QUERY = (
    "[Console]::OutputEncoding = [Text.Encoding]::UTF8; "
    "Get-CimInstance Win32_VideoController | Select-Object Name, DriverVersion, PNPDeviceID | ConvertTo-Json"
)


@dataclass(frozen=True)
class Adapter:
    vendor: str  # "amd" or "nvidia"
    name: str
    driver: str = ""

    @property
    def arch(self) -> str | None:
        """A Radeon's target, guessed from its name."""
        return arch_of_product(self.name)


def find_adapters(windows: bool, sysfs: Path = Path("/sys")) -> list[Adapter]:
    """NVIDIA's cards first: beside one, a Radeon is nearly always the processor's own."""
    if windows:
        listed = from_windows_query(
            ask(["powershell", "-NoProfile", "-NonInteractive", "-Command", WINDOWS_QUERY], encoding="utf-8-sig").text
        )
    else:
        listed = _from_sysfs(sysfs)
    nvidia = _from_nvidia_smi() or [adapter for adapter in listed if adapter.vendor == "nvidia"]
    return nvidia + [adapter for adapter in listed if adapter.vendor == "amd"]


def from_windows_query(text: str) -> list[Adapter]:
    try:
        listed = json.loads(text)
    except ValueError:
        return []
    adapters = []
    for entry in listed if isinstance(listed, list) else [listed]:  # PowerShell unwraps a list of one.
        match = isinstance(entry, dict) and re.search(r"ven_(\w{4})", str(entry.get("PNPDeviceID")).lower())
        if vendor := PCI_VENDORS.get(match[1] if match else ""):
            adapters.append(Adapter(vendor, entry.get("Name") or vendor, entry.get("DriverVersion") or ""))
    return adapters


def _from_nvidia_smi() -> list[Adapter]:
    answer = ask([NVIDIA_SMI, "--query-gpu=name,driver_version", "--format=csv,noheader"])
    rows = re.findall(r"^(.+), (\d[\d.]+)$", answer.text, re.MULTILINE) if answer.ok else []
    return [Adapter("nvidia", name, driver) for name, driver in rows]


def _from_sysfs(sysfs: Path) -> list[Adapter]:
    adapters = []
    for device in sorted(sysfs.glob("bus/pci/devices/*")):
        vendor = PCI_VENDORS.get(_read(device / "vendor").removeprefix("0x"))
        if not vendor or not _read(device / "class").startswith(DISPLAY_OR_ACCELERATOR):
            continue
        driver = ""
        if (device / "driver").exists():
            module = (device / "driver").resolve().name
            driver = f"{module} {_read(sysfs / 'module' / module / 'version') or 'in Linux ' + platform.release()}"
        name = _read(device / "product_name") or f"{vendor.upper()} device {_read(device / 'device')}"
        adapters.append(Adapter(vendor, name, driver))
    return adapters


def _read(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8", errors="replace").strip()
    except OSError:
        return ""
