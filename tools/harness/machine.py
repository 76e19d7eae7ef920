"""The device to measure on, and what a report says about it."""

from __future__ import annotations

import platform
from collections.abc import Container

import torch

from ... import __version__
from ...attention_backends import status
from ...attention_backends.registry import BACKENDS
from ...system.errors import UserError
from ...system.fingerprint import fingerprint

ONLY_BY_NAME = "it runs only if you name it"


def find_device(name: str | None) -> torch.device:
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    choices = {f"cuda:{index}": torch.device("cuda", index) for index in range(count)} | {"cpu": torch.device("cpu")}
    wanted = next(iter(choices)) if name is None else name.strip().lower()
    wanted = "cuda:0" if wanted == "cuda" else f"cuda:{wanted}" if wanted.isdigit() else wanted
    if wanted not in choices:
        raise UserError(f"There is no device {wanted[:40]!r} here. Choose one of: {', '.join(choices)}.")
    return choices[wanted]


def machine_details(device: torch.device) -> dict[str, str]:
    """For a report that gets pasted in public, so no user name and no path."""
    found = fingerprint(device)
    details = {"GPU": "none"}
    if device.type == "cuda":
        memory = torch.cuda.get_device_properties(device).total_memory / 2**30
        details = {
            "GPU": found["gpu"],
            "Target": found["arch"],
            "Memory": f"{memory:.0f} GB",
            "Driver": found["driver"],
        }
    details |= {"System": f"{platform.system()} {platform.release()}", "Python": platform.python_version()}
    details |= {"torch": found["torch"], "Triton": found["triton"] or "none", "Attention Pack": __version__}
    builds = dict.fromkeys(filter(None, (each.build() for each in BACKENDS.values() if not each.kernel)))
    return details | ({"Packages": "; ".join(builds)} if builds else {})


def unavailable(device: torch.device, named: Container[str] = ()) -> dict[str, str]:
    """Why each backend is left out that cannot run here, or may not unless it is `named`."""
    reasons = {}
    for row in status.availability(device, named):
        if not row["available"]:
            reasons[row["name"]] = row["reason"]
        elif row["only_by_name"] and row["name"] not in named:
            reasons[row["name"]] = f"{ONLY_BY_NAME}: {row['only_by_name']}"
    return reasons
