"""What the guard has learnt about one device in this process."""

from __future__ import annotations

import itertools
import threading
from collections import Counter
from collections.abc import Hashable

import torch

from ..plan import Plan
from ..state.per_device import PerDevice
from .flag import StandingFlag
from .incident import Incident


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

    def make_flag(self) -> None:
        """Not while a CUDA graph is captured. The flag is never freed, since a later graph may hold its address."""
        with self.mutex, torch.inference_mode(False):
            self.flag = self.flag or StandingFlag(self.device)


_states = PerDevice(DeviceState)
of = _states.__getitem__
forget = _states.clear
