"""Repeatable forward passes under the guard: a sampler's steps, a VAE's decode, an encoder."""

from __future__ import annotations

import threading
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from typing import TypeVar

import torch
from torch import Tensor

from ..backend import FLOAT_DTYPES
from ..call import Call
from ..notices import logger
from . import device_state, late_reading, messages, staleness
from .flag import Reading
from .stack_room import with_stack_room
from .watch import Spot, Watch, current

Result = TypeVar("Result")

NO_CULPRIT = (
    "One pass looked wrong and was repeated, and then no call was at fault. "
    "The rest of this run was checked call by call, which is slower."
)


class GuardedRun:
    """Call `finish` after the last pass, or use this as a context manager.

    `on_message(text, backend)` hears once of each backend that is caught, and with None of NaN that arose elsewhere.
    `on_caught(call, backend, cause)` gets the first call on which each backend was caught.
    `subject` names what runs, and `advice` says what to try if it makes NaN by itself.
    """

    def __init__(
        self,
        on_message: Callable[[str, str | None], object] | None = None,
        on_caught: Callable[[Call, str, str], object] | None = None,
        subject: str = "the model",
        advice: str = messages.MODEL_ADVICE,
    ) -> None:
        self.calls: Counter[str] = Counter()  # by backend; a pass that was repeated counts once
        self.handed_over: Counter[str] = Counter()  # those of them that another backend passed on by design
        self.fallbacks = 0
        self.notes: list[str] = []  # why calls did not run as asked, and the guard's messages
        self.redone = 0
        self._on_message = on_message
        self._on_caught = on_caught
        self._subject = subject
        self._advice = advice
        self._told: set[str | None] = set()
        self._caught: set[str] = set()
        self._devices: set[torch.device] = set()
        self._careful = False
        self._passes = 0
        self._calls_per_pass = 0
        self._unread_results: list[tuple[Reading, str]] = []  # each with what to say if it holds NaN
        self._mutex = threading.RLock()

    def __enter__(self) -> GuardedRun:
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        if error_type is None:
            self.finish()

    def evaluate(self, forward: Callable[[], Result], device: torch.device) -> Result:
        """Run one forward pass. If its attention went wrong, run it again with every call checked."""
        if current.watch is not None:  # a model inside a model
            return forward()
        device = device_state.of(device).device
        if device not in self._devices:
            self._devices.add(device)
            staleness.drop_stale_plans(device)
        if late := late_reading.current.reader:
            late.rewinds.add(self._forget_passes)
        result, watch = self._watched(forward, device, self._careful, late.begin_pass() if late else None)
        is_put_off = late is not None and late.puts_off(watch)
        if not (watch.careful or is_put_off) and watch.saw_trouble():
            del result
            had_culprit = watch.caught_one
            result, watch = self._watched(forward, device, True, watch.spot)
            with self._mutex:
                self.redone += 1
                # With no culprit the flag would rise again, and checking each call costs less than repeating.
                self._careful |= not (had_culprit or watch.caught_one)
                if self._careful and watch.first_bad_call is None and NO_CULPRIT not in self.notes:
                    self.notes.append(NO_CULPRIT)
        watch.note_length()
        self._add_up(watch)
        self._look_at_result(result, watch)
        return result

    @property
    def is_careful(self) -> bool:
        """Whether it checks every call from now on."""
        return self._careful

    def finish(self) -> None:
        """Waits for the last result, to tell the user if it holds NaN."""
        self._read_results(wait=True)

    def _watched(
        self, forward: Callable[[], Result], device: torch.device, careful: bool, spot: Spot | None
    ) -> tuple[Result, Watch]:
        current.watch = watch = Watch(device, careful, spot, self._calls_per_pass, self._tell, self._catch)
        try:
            return with_stack_room(forward), watch
        finally:
            current.watch = None

    def _forget_passes(self) -> None:
        self.calls.clear()
        self.handed_over.clear()
        self._unread_results.clear()
        self.fallbacks = self._passes = 0

    def _add_up(self, watch: Watch) -> None:
        with self._mutex:
            self._calls_per_pass = watch.calls
            for plan, count in watch.counts.items():
                self.calls[plan.backend.name] += count
                self.handed_over[plan.backend.name] += count * plan.handed_over
                self.fallbacks += count * plan.fell_back
                # The guard's own message has said it already.
                if plan.note and plan.note not in self.notes and not (plan.avoids and plan.avoids in self._told):
                    self.notes.append(plan.note)

    def _look_at_result(self, result: object, watch: Watch) -> None:
        """Only the first NaN of a run is told, since all later ones follow from it."""
        with self._mutex:
            self._passes += 1
            words = self._subject, self._advice, self._passes
        if watch.first_bad_call is not None:
            self._read_results(wait=True)
            self._tell(messages.before_call(*words, watch.first_bad_call), None)
        self._read_results(wait=False)  # Only the earlier ones: this pass's own flag may be unread.
        if None in self._told:
            return
        flags = {}
        for tensor in _tensors_in(result):
            flags[tensor.device] = watch.flags[tensor.device]  # still down, or the pass is repeated
            flags[tensor.device].add_sum_of(tensor)
        message = messages.after_last_call(*words, watch.calls)
        with self._mutex:
            self._unread_results += [(flag.start_reading(), message) for flag in flags.values()]

    def _read_results(self, wait: bool) -> None:
        with self._mutex:
            while self._unread_results and (wait or self._unread_results[0][0].has_arrived):
                reading, message = self._unread_results.pop(0)
                if reading.is_up():
                    self._tell(message, None)

    def _tell(self, message: str, backend: str | None) -> None:
        with self._mutex:
            if backend in self._told:
                return
            self._told.add(backend)
            self.notes.append(message)
        logger.warning("Attention Pack: %s", message)
        if self._on_message:
            self._on_message(message, backend)

    def _catch(self, call: Call, backend: str, cause: str) -> None:
        with self._mutex:
            if backend in self._caught:
                return
            self._caught.add(backend)
        if self._on_caught:
            self._on_caught(call, backend, cause)


def _tensors_in(result: object) -> Iterator[Tensor]:
    if isinstance(result, (tuple, list, Mapping)):
        for part in result.values() if isinstance(result, Mapping) else result:
            yield from _tensors_in(part)
    elif type(result) is Tensor and result.dtype in FLOAT_DTYPES and _is_ordinary(result):
        yield result


def _is_ordinary(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and not (tensor.is_nested or tensor.is_meta)
