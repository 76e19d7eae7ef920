"""A device's folder on disk, and the stores in it."""

from __future__ import annotations

import functools
import hashlib
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from ... import kernels
from ...system import state
from ...system.fingerprint import fingerprint
from ...system.gpu import detect
from ...system.state import Entry, Store
from .per_device import PerDevice


class StoredState:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._stores: dict[Path, Store[Any]] = {}

    @functools.cached_property
    def about(self) -> dict[str, Any]:
        revision = kernels.FAMILY_REVISIONS.get(detect(self.device).family, 0)
        return {**fingerprint(self.device), "kernels": kernels.KERNEL_VERSION + revision}

    @property
    def folder(self) -> Path:
        """Another driver, torch, Triton or kernel version gets another one, and starts afresh."""
        return state.home() / f"{self.about['arch']}-{digest(self.about)}"

    def store(self, name: str, parse: Callable[[Any], Entry]) -> Store[Entry]:
        """One `parse` per name."""
        path = self.folder / f"{name}.json"
        return self._stores.get(path) or self._stores.setdefault(path, Store(path, parse, self.about))

    def entries_seen(self, name: str) -> object:
        """What that store holds now, if this process has looked into it before."""
        store = self._stores.get(self.folder / f"{name}.json")
        return store.entries() if store else {}


_states = PerDevice(StoredState)
of = _states.__getitem__
forget = _states.clear


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:12]
