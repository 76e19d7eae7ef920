"""This GPU's stored state. Another driver, torch, Triton or kernel version gets another folder, and starts afresh."""

from __future__ import annotations

import functools
import hashlib
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from .. import kernels
from ..system import state
from ..system.fingerprint import fingerprint
from ..system.state import Entry, Store


def folder(device: torch.device) -> Path:
    about = _about(device)
    return state.home() / f"{about['arch']}-{digest(about)}"


def store(device: torch.device, name: str, parse: Callable[[Any], Entry] = lambda entry: entry) -> Store[Entry]:
    """The store `name` of this GPU, with one `parse` per name."""
    path = folder(device) / f"{name}.json"
    if path not in _open:
        _open.setdefault(path, Store(path, parse, _about(device)))
    return _open[path]


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:12]


def forget() -> None:
    _open.clear()
    _about.cache_clear()


@functools.cache
def _about(device: torch.device) -> dict[str, Any]:
    return {**fingerprint(device), "kernels": kernels.KERNEL_VERSION}


_open: dict[Path, Store[Any]] = {}
