"""One real, checked call of a backend. The doctor runs this in a child process."""

from __future__ import annotations

import math
import traceback
from collections.abc import Sequence

import torch

from ...attention_backends import status
from ...attention_backends.adapters.bases import turned_off
from ...attention_backends.backend import FULL, Unsupported, require_support
from ...attention_backends.call import Call
from ...attention_backends.function import unguarded
from ...attention_backends.guard import checked_launch, incidents, markers
from ...attention_backends.guard.incident import CRASHED
from ...attention_backends.guard.verdict import judge
from ...attention_backends.names import ADAPTER_NAMES
from ...attention_backends.outside import describe_error
from ...attention_backends.plan import Plan
from ...attention_backends.registry import BACKENDS
from ...system import tritons
from ...system.gpu import detect
from .snapshot import FAILED, UNAVAILABLE, WORKS

HEADS, HEAD_SIZE = 2, 128  # The head size of Flux and Wan, and the one at which tiles stop fitting.
EVERY_BLOCK = 1.0  # Sparse attention can be held to an answer on random inputs only if it skips nothing.
# Queries that end in a ragged tile, and keys in whole tiles of 64, without which sageattention 1 is refused.
LENGTHS = {"cuda": (1000, 1024), "cpu": (150, 192)}


def backend_names() -> list[str]:
    return list(ADAPTER_NAMES)


def trial_call(device: torch.device) -> Call:
    generator, (queries, keys) = torch.Generator().manual_seed(0), LENGTHS[device.type]
    tensors = (torch.randn(1, length, HEADS, HEAD_SIZE, generator=generator) for length in (queries, keys, keys))
    query, key, value = (tensor.half().to(device).transpose(1, 2) for tensor in tensors)
    return Call(query, key, value)


def marker_prefix(index: int) -> str:
    return markers.own_prefix(incidents.marker_folder(_device(index)))


def _device(index: int) -> torch.device:
    return torch.device("cuda", index) if torch.cuda.is_available() else torch.device("cpu")


def prove(backend: str, index: int = 0, off: Sequence[str] = ()) -> dict[str, str]:
    """`off` names the packages that ComfyUI was told to leave alone."""
    turned_off.inherit(off)
    device = _device(index)
    call = trial_call(device)
    try:
        if not BACKENDS[backend].is_turned_off():
            require_support(BACKENDS[backend], call)
        if reason := _why_untried(backend, device):
            raise Unsupported(f"not tried: {reason}")
        out = _launch(backend, call)
        verdict = judge(call, out, BACKENDS[backend].with_settings(None, EVERY_BLOCK).tolerance(call))
    except Unsupported as reason:
        return {"status": UNAVAILABLE, "detail": str(reason)}
    except Exception as error:
        return {"status": FAILED, "detail": describe_error(error), "output": traceback.format_exc()}
    if verdict.cause:
        return {"status": FAILED, "detail": f"it {verdict.what}"}
    set_aside = [row["message"] for row in status.set_aside(device) if row["backend"] == backend]
    details = [f"relative error {verdict.error or math.nan:.1e}", BACKENDS[backend].build(), *set_aside[:1]]
    return {"status": WORKS, "detail": "; ".join(filter(None, details))}


def _why_untried(name: str, device: torch.device) -> str | None:
    """Nobody named this backend, and the doctor must not be what freezes the machine."""
    backend = BACKENDS[name]
    may_freeze = backend.precision != FULL and tritons.at_risk_from_int8(detect(device))
    crashes = (row["message"] for row in status.set_aside(device) if row["cause"] == CRASHED and may_freeze)
    return backend.why_only_by_name(device) or next(crashes, None)


def _launch(backend: str, call: Call) -> torch.Tensor:
    """Steps down the ladder past tiles that do not fit, as a real run would."""
    plan = unguarded.prepare(backend, call, density=EVERY_BLOCK)
    for smaller in BACKENDS[backend].tiles(call)[1:]:
        try:
            return _marked_launch(plan, call)
        except Exception as error:
            if type(error).__name__ != "OutOfResources":
                raise
        plan = unguarded.prepare(backend, call, smaller, EVERY_BLOCK)
    return _marked_launch(plan, call)


def _marked_launch(plan: Plan, call: Call) -> torch.Tensor:
    """If this freezes the machine, neither the doctor nor the guard will launch it again unasked."""
    with checked_launch.marked(plan, call):
        return plan.launch(call)
