"""The tuner as a background job, which ComfyUI's routes start, follow and cancel."""

from __future__ import annotations

import logging
import threading
from typing import Any

import torch

from ...system.errors import UserError
from ...system.gpu import detect, unlike_places
from ...system.privacy import shareable
from ..harness.shapes import parse_shapes
from .report import CANCELLED, DONE, FAILED, RUNNING
from .tuner import DEFAULT_SHAPES, Options, Tuner

log = logging.getLogger(__name__)

_starting = threading.Lock()
_tuners: list[Tuner] = []  # one for each kind of GPU, which run in turn


def start(*devices: torch.device) -> bool:
    """False if it is running already."""
    global _tuners
    with _starting:
        if any(tuner.report.state == RUNNING for tuner in _tuners):
            return False
        unlike = [devices[place] for place in unlike_places([detect(device) for device in devices])]
        names = [str(device) if device.type == "cuda" else "cpu" for device in unlike]
        finished = all(tuner.report.state == DONE for tuner in _tuners)
        shapes = parse_shapes([DEFAULT_SHAPES])
        _tuners = [Tuner(Options(shapes, device=name, fresh_once_tuned=finished)) for name in names]
        threading.Thread(target=_run, args=(_tuners,), name="attention-pack tuner", daemon=True).start()
        return True


def cancel(why: str = "") -> None:
    """Returns at once. The child processes are gone a moment later. `why` then leads the status's message."""
    for tuner in _tuners:
        tuner.cancel(why)


def status() -> dict[str, Any]:
    """Of the GPU that is being tuned; afterwards of the first that did not finish, if there is one."""
    if not (tuners := _tuners):
        return {"state": "idle"}
    tuner = min(tuners, key=lambda each: {RUNNING: 0, FAILED: 1, DONE: 3}.get(each.report.state, 2))
    report = tuner.report
    state = report.state
    which = [f"{tuner.options.device}:"] if len(tuners) > 1 else []
    message = {RUNNING: [report.doing], FAILED: report.faults}.get(
        state, [report.summary, *report.faults, *report.notes]
    )
    why = [tuner.why_cancelled] if state == CANCELLED and tuner.why_cancelled else []
    return {
        "state": state,
        "fraction": min(report.elapsed / report.budget, 1.0),
        "elapsed": report.elapsed,
        "budget": report.budget,
        "tried": report.resumed + report.tried,
        "message": shareable(" ".join(why + which + message)),
        "winners": [shareable(winner) for each in tuners for winner in each.report.winners],
    }


def _run(tuners: list[Tuner]) -> None:
    for tuner in tuners:
        if any(each.report.state == CANCELLED for each in tuners):
            tuner.report.state = CANCELLED
        else:
            _tune(tuner)


def _tune(tuner: Tuner) -> None:
    try:
        log.info("Attention Pack tuner\n%s", tuner.run().as_text())
    except Exception as error:
        log.error("Attention Pack: tuning failed: %s", error, exc_info=not isinstance(error, UserError))
        tuner.report.faults = [str(error)]
        tuner.report.state = FAILED
