"""What a run's attention cost, and what it gained."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ....attention_backends.names import HOST, SPARSE_NAME
from .baseline import BASELINE
from .clock import CallGroup, Clock

SAMPLING, NODE_WORK = "sampling", "this node's work"
MOST_UNCOMPARED = 0.2  # of attention's time. That much counts as no gain; with more there is no comparison.
TIE = 1.1  # Two short timings cannot tell a smaller loss from none.
LEAST_OFFLOADED, MINOR_SHARE = 0.05, 0.25


class Receipt(NamedTuple):
    work: str
    seconds: float
    attention_seconds: float
    comfyui_seconds: float | None
    preparing_seconds: float  # compiling and racing, which `seconds` leaves out
    offloaded: float  # the share of the model's weights that was not on the GPU

    def as_dict(self) -> dict[str, Any]:
        return {**self._asdict(), "text": str(self)}

    def __str__(self) -> str:
        share = self.attention_seconds / self.seconds
        text = f"Attention took {_time(self.attention_seconds)}, {share:.0%} of {self.work} ({_time(self.seconds)})."
        if self.comfyui_seconds is not None:
            text += f" ComfyUI's own would have taken about {_time(self.comfyui_seconds)}."
        if self.offloaded >= LEAST_OFFLOADED:
            text += f" {self.offloaded:.0%} of the model did not fit on the GPU"
            text += ": a smaller file of it may gain more than any backend." if share < MINOR_SHARE else "."
        if self.preparing_seconds >= 1:
            text += f" Compiling and racing took {_time(self.preparing_seconds)} more, which later runs are spared."
        return text


def receipt_of(clock: Clock, work: str, offloaded: float = 0.0) -> Receipt | None:
    """Waits for the GPU. None for a run with too few calls to time."""
    if not any(group.spans for group in clock.groups.values()):
        return None
    seconds, preparing = clock.stop()
    times = {group: group.seconds() for group in clock.groups.values()}
    BASELINE.earn(seconds)
    own = {group: _on_comfyui(group, times[group]) for group in sorted(times, key=times.__getitem__, reverse=True)}
    uncompared = sum(times[group] for group, time in own.items() if time is None)
    gpus = len({group.device for group in times if group.device.type != "cpu"}) or 1  # They work side by side.
    attention = sum(times.values())
    comfyui = (uncompared + sum(filter(None, own.values()))) / gpus
    compared = uncompared <= MOST_UNCOMPARED * attention
    return Receipt(work, seconds, min(attention / gpus, seconds), comfyui if compared else None, preparing, offloaded)


def added_up(receipts: Sequence[Mapping[str, Any]]) -> Receipt:
    def total(name: str) -> float:
        return sum(receipt[name] for receipt in receipts)

    compared = all(receipt["comfyui_seconds"] is not None for receipt in receipts)
    return Receipt(
        receipts[0]["work"],
        total("seconds"),
        total("attention_seconds"),
        total("comfyui_seconds") if compared else None,
        total("preparing_seconds"),
        max(receipt["offloaded"] for receipt in receipts),
    )


def offloaded_share(model: Any) -> float:
    """Of a ModelPatcher that is loaded."""
    if model.load_device.type == "cpu" or not (size := model.model_size()):
        return 0.0
    return max(1 - model.loaded_size() / size, 0.0)


def _on_comfyui(group: CallGroup, seconds: float) -> float | None:
    """In a run, a short call's time includes the GPU's wait for Python. Timed after the run, it does not.

    So our backend is timed after the run as well. What it took longer in the run, ComfyUI's would have waited too.
    """
    plan, sketch = group.plan, group.sketch
    if group.taker == HOST or not seconds or (plan and plan.backend.name == HOST):
        return seconds
    in_run = ours = seconds / group.calls
    if not sketch or (theirs := BASELINE.seconds_per_call(sketch, in_run)) is None:
        return None
    # A call that has to be sliced is too long for the wait to matter, and random numbers have no sparsity.
    if plan and sketch.share == 1 and plan.backend.name != SPARSE_NAME:
        on_backend = sketch._replace(backend=plan.backend, hand_set=plan.tile if plan.hand_set else None)
        if (after_run := BASELINE.seconds_per_call(on_backend, in_run)) is None:
            return None
        ours = min(after_run, in_run)
    if theirs <= ours <= TIE * theirs:
        return seconds
    return seconds + group.calls * (theirs - ours)


def _time(seconds: float) -> str:
    if seconds < 0.1:
        return f"{seconds * 1e3:.{int(seconds < 0.01)}f} ms"
    return f"{seconds:.{2 if seconds < 1 else 1 if seconds < 100 else 0}f} s"
