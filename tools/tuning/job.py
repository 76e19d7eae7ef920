"""The tuner as a background job, which ComfyUI's routes start, follow and cancel."""

from __future__ import annotations

import logging
import threading
from typing import Any

import torch

from ...system.errors import UserError
from ..benchmark.shapes import parse_shapes
from .report import FAILED, RUNNING
from .tuner import DEFAULT_SHAPES, Options, Tuner

log = logging.getLogger(__name__)

_starting = threading.Lock()
_tuner: Tuner | None = None


def start(device: torch.device) -> bool:
    """False if it is running already."""
    global _tuner
    with _starting:
        if _tuner and _tuner.report.state == RUNNING:
            return False
        _tuner = Tuner(Options(parse_shapes([DEFAULT_SHAPES]), device=str(device) if device.type == "cuda" else "cpu"))
        threading.Thread(target=_run, args=(_tuner,), name="attention-pack tuner", daemon=True).start()
        return True


def cancel() -> None:
    """Returns at once. The child processes are gone a moment later."""
    if _tuner:
        _tuner.cancel()


def status() -> dict[str, Any]:
    if _tuner is None:
        return {"state": "idle"}
    report = _tuner.report
    state = report.state
    message = {RUNNING: [report.doing], FAILED: report.faults}.get(
        state, [report.summary, *report.faults, *report.notes]
    )
    return {
        "state": state,
        "fraction": min(report.elapsed / report.budget, 1.0),
        "elapsed": report.elapsed,
        "budget": report.budget,
        "tried": report.resumed + report.tried,
        "message": " ".join(message),
        "winners": report.winners,
    }


def _run(tuner: Tuner) -> None:
    try:
        log.info("Attention Pack tuner\n%s", tuner.run().as_text())
    except Exception as error:
        log.error("Attention Pack: tuning failed: %s", error, exc_info=not isinstance(error, UserError))
        tuner.report.faults = [str(error)]
        tuner.report.state = FAILED
