"""A flag on the device that NaN and inf raise, and that can be read without waiting."""

from __future__ import annotations

import numpy
import torch
from torch import Tensor

SLOTS = 256


class Reading:
    """A copy of the flag that is queued now, so that `is_up` need not wait for the work that is queued after it."""

    def __init__(self, cells: Tensor) -> None:
        self._copy = cells.to("cpu", non_blocking=cells.is_cuda)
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

    def is_up(self) -> bool:
        """Waits for the reading that was started, or else for the device."""
        return (self.reading or Reading(self._cells)).is_up()

    def was_up(self) -> bool:
        """Never waits: it starts a reading, and says no until that has arrived. A yes lowers the flag."""
        reading = self.reading or self.start_reading()
        if not reading.has_arrived:
            return False
        self.reading = None
        if is_up := reading.is_up():
            self._cells.zero_()
        return is_up
