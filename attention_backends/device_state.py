"""All that is known about one device: its stored state, and what this process has learnt."""

from __future__ import annotations

import functools
import hashlib
import itertools
import json
import threading
from collections import Counter
from collections.abc import Callable, Hashable
from pathlib import Path
from typing import Any

import torch

from .. import kernels
from ..system import state
from ..system.fingerprint import fingerprint
from ..system.gpu import detect
from ..system.state import Entry, Store
from .flag import StandingFlag
from .incident import Incident
from .plan import Plan


class DeviceState:
    """A GPU's own thread never waits for another GPU's. `mutex` is for the server's threads, which ask and restore."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.mutex = threading.RLock()
        self.plans: dict[Hashable, Plan] = {}  # by a call's signature
        self.grounds: object = None  # the stored state that the plans were made from
        self.proved: set[tuple[str, ...]] = set()  # the first uses that have passed
        self.passing_incidents: dict[str, Incident] = {}  # those that end with this process
        self.explained: set[str] = set()  # the backends whose incidents this process has reported
        self.flag: StandingFlag | None = None  # for calls outside a forward pass
        self.turns = itertools.count()  # of the checks outside a forward pass
        self.pass_lengths: dict[Hashable, int] = {}  # by model, for the spot checks
        self.pass_counts: Counter[Hashable] = Counter()
        self._stores: dict[Path, Store[Any]] = {}

    @functools.cached_property
    def about(self) -> dict[str, Any]:
        revision = kernels.FAMILY_REVISIONS.get(detect(self.device).family, 0)
        return {**fingerprint(self.device), "kernels": kernels.KERNEL_VERSION + revision}

    def make_flag(self) -> None:
        """Not while a CUDA graph is captured. The flag is never freed, since a later graph may hold its address."""
        with self.mutex, torch.inference_mode(False):
            self.flag = self.flag or StandingFlag(self.device)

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


class _States(dict[torch.device, DeviceState]):
    def __missing__(self, device: torch.device) -> DeviceState:
        if device.type == "cuda" and device.index is None:
            return self[torch.device("cuda", torch.cuda.current_device())]
        if device.type == "cpu" and device.index is not None:
            return self[torch.device("cpu")]
        return self.setdefault(device, DeviceState(device))


_states = _States()
of = _states.__getitem__
forget = _states.clear


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:12]
