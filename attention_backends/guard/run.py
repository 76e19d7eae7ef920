"""One sampling run under the guard: what really ran, and the redo of an evaluation that went wrong."""

from __future__ import annotations

import itertools
import threading
from collections import Counter
from collections.abc import Callable
from typing import TypeVar

import torch

from .. import dispatch
from ..call import Call
from ..notices import logger
from .incidents import Incident
from .watch import Watch, current

Result = TypeVar("Result")

SPOT_STRIDE = 1009  # a prime, so that the spot checks come to every layer in turn
NO_CULPRIT = (
    "One evaluation looked wrong and was redone, and then no call was at fault. "
    "The rest of this run was checked call by call, which is slower."
)
_turns = itertools.count()  # goes on from run to run, so that short runs do not all check the same layers


class Run:
    """`on_message(text, backend)` hears once of each backend that is caught, and with None of bad inputs.

    `on_caught(call, backend, cause)` gets the first call on which each backend was caught.
    """

    def __init__(
        self,
        on_message: Callable[[str, str | None], object] | None = None,
        on_caught: Callable[[Call, str, str], object] | None = None,
    ) -> None:
        self.calls: Counter[str] = Counter()  # by backend; an evaluation that was redone counts once
        self.fallbacks = 0
        self.notes: list[str] = []  # why calls did not run as asked, and the guard's messages
        self.redone = 0
        self._on_message = on_message
        self._on_caught = on_caught
        self._told: set[str | None] = set()
        self._caught: set[str] = set()
        self._devices: set[torch.device] = set()
        self._careful = False
        self._checkable_calls = 1
        self._calls_per_evaluation = 0
        self._mutex = threading.Lock()

    def evaluate(self, forward: Callable[[], Result], device: torch.device) -> Result:
        """Run one forward pass of a model. If its attention went wrong, run it again with every call checked."""
        if current.watch is not None:  # a model inside a model
            return forward()
        if device.type == "cuda" and device.index is None:
            device = torch.device("cuda", torch.cuda.current_device())
        if device not in self._devices:
            self._devices.add(device)
            dispatch.refresh(device)
        turn = next(_turns)
        result, watch = self._watched(forward, device, turn, self._careful)
        if not watch.careful and watch.saw_trouble():
            del result
            self.redone += 1
            had_culprit = watch.caught_one
            result, watch = self._watched(forward, device, turn, careful=True)
            # With no culprit the flag would rise again, and checking each call costs less than redoing.
            self._careful = not (had_culprit or watch.caught_one)
            if self._careful and None not in self._told:
                self.notes.append(NO_CULPRIT)
        else:
            self._checkable_calls = max(watch.checkable_calls, 1)
        self._calls_per_evaluation = watch.calls
        self._add_up(watch)
        return result

    def _watched(
        self, forward: Callable[[], Result], device: torch.device, turn: int, careful: bool
    ) -> tuple[Result, Watch]:
        spot = turn * SPOT_STRIDE % self._checkable_calls
        current.watch = watch = Watch(device, careful, turn, spot, self._calls_per_evaluation, self._tell, self._catch)
        try:
            return forward(), watch
        finally:
            current.watch = None

    def _add_up(self, watch: Watch) -> None:
        with self._mutex:
            for plan, count in watch.counts.items():
                self.calls[plan.backend.name] += count
                self.fallbacks += count * plan.fell_back
                # The guard's own message has said it already.
                if plan.note and plan.note not in self.notes and not (plan.avoids and plan.avoids in self._told):
                    self.notes.append(plan.note)

    def _tell(self, message: str, backend: str | None) -> None:
        with self._mutex:
            if backend in self._told:
                return
            self._told.add(backend)
            self.notes.append(message)
        logger.warning("Attention Pack: %s", message)
        if self._on_message:
            self._on_message(message, backend)

    def _catch(self, call: Call, incident: Incident) -> None:
        if incident.backend not in self._caught:
            self._caught.add(incident.backend)
            if self._on_caught:
                self._on_caught(call, incident.backend, incident.cause)
