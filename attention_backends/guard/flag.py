"""A flag on the device that NaN and inf raise, and that can be read without waiting."""

from __future__ import annotations

import itertools
import math

import numpy
import torch
from torch import Tensor

SLOTS, STANDING_SLOTS = 256, 16


class Reading:
    """A copy of the flag that is queued now, so that `is_up` need not wait for the work that is queued after it."""

    def __init__(self, cells: Tensor) -> None:
        self._copy = cells.to("cpu", non_blocking=cells.is_cuda, copy=True)
        self._event = torch.cuda.current_stream(cells.device).record_event() if cells.is_cuda else None

    @property
    def has_arrived(self) -> bool:
        return self._event is None or self._event.query()

    def is_up(self) -> bool:
        if self._event:
            self._event.synchronize()
        cells = self._copy.numpy()
        return bool(cells[0]) or not numpy.isfinite(cells.view(numpy.float32)).all()


class Flag:
    """Our kernels raise `overflow` themselves. Other tensors each leave their sum in a slot."""

    def __init__(self, device: torch.device) -> None:
        self._cells = torch.zeros(1 + SLOTS, dtype=torch.int32, device=device)  # one tensor, so one copy reads it all
        self.overflow = self._cells[:1]
        self._slots = self._cells[1:].view(torch.float32)
        self._used = 0
        self.reading: Reading | None = None

    def add_sum_of(self, tensor: Tensor) -> None:
        if (slot := self._used) == SLOTS:
            self.raise_if(self._slots.mul(0).sum().isnan())
            slot = 0
        torch.sum(tensor.detach() if tensor.requires_grad else tensor, None, dtype=torch.float32, out=self._slots[slot])
        self._used = slot + 1

    def raise_if(self, condition: Tensor) -> None:
        self.overflow.bitwise_or_(condition)

    def start_reading(self) -> Reading:
        self.reading = reading = Reading(self._cells)
        return reading


class StandingFlag:
    """For calls outside a forward pass, which has no end to wait for. It is read often, so all is made beforehand."""

    def __init__(self, device: torch.device) -> None:
        self._cells = torch.zeros(1 + STANDING_SLOTS, dtype=torch.int32, device=device)
        self.overflow = self._cells[:1]
        self._slots = itertools.cycle(self._cells[1:].view(torch.float32).unbind())
        self._event = torch.cuda.Event() if device.type == "cuda" else None
        self._copy = self._cells.cpu().pin_memory() if self._event else self._cells.cpu()
        # As a float, a raised `overflow` is tiny, so it is read apart.
        self._flags, self._sums = self._copy.numpy().data, self._copy.view(torch.float32).numpy().data

    def was_up(self, out: Tensor) -> bool:
        """Adds this output. On a GPU it never waits, so the answer is about earlier ones. A yes lowers the flag."""
        torch.sum(out.detach() if out.requires_grad else out, None, dtype=torch.float32, out=next(self._slots))
        if self._event is None:
            if self._copy is not self._cells:
                self._copy.copy_(self._cells)
        elif not self._event.query():
            return False
        if is_up := bool(self._flags[0]) or not math.isfinite(sum(self._sums)):
            self._cells.zero_()
        if self._event:
            self._copy.copy_(self._cells, non_blocking=True)
            self._event.record(torch.cuda.current_stream(out.device))
        return is_up
