"""The child's side of a session: makes the inputs, runs calls, and judges and times them."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import importlib
import math
import os
import statistics
from collections.abc import Callable
from time import perf_counter
from typing import Any

import torch
from torch import Tensor

from ...attention_backends import attention, direct, dispatch, status
from ...attention_backends.bundled import Bundled
from ...attention_backends.call import Call
from ...attention_backends.guard import check, incidents, trial
from ...attention_backends.names import BACKEND_NAMES
from ...attention_backends.plan import Request
from ...attention_backends.registry import BACKENDS
from ...kernels import config
from ...kernels.tile import Tile
from ...system import gpu, rocm
from ...system.errors import UserError
from . import patched_sage
from .lineup import PATCHED_SAGE, precision_of
from .machine import find_device, machine_details, unavailable
from .rejections import as_rejection
from .report import UNSUPPORTED, WRONG
from .session import Rejected
from .workload import Inputs, Workload

SAMPLED_HEADS = 12  # The error is the mean over this many heads, on other rows in each.

_device = torch.device("cpu")


def start(device: str | None) -> dict[str, Any]:
    global _device
    try:
        _device = find_device(device)
    except UserError as error:
        return {"refusal": str(error)}
    free_bytes = 0
    if _device.type == "cuda":
        torch.cuda.set_device(_device)
        free_bytes = torch.cuda.mem_get_info()[0]
    else:
        os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it on import, which has not happened yet.
    torch.set_grad_enabled(False)
    rocm.prepare_triton()
    if BACKENDS["fa2_triton"].why_unavailable(_device) is None:
        importlib.import_module("...kernels.cache_keys", __package__).settle()
    return {
        "device": str(_device),
        "gpu": dataclasses.asdict(gpu.detect(_device)),
        "details": machine_details(_device),
        "free_bytes": free_bytes,
        "unavailable": {**unavailable(_device), **patched_sage.unavailable()},
        "precisions": {name: precision_of(name) for name in (*BACKEND_NAMES, PATCHED_SAGE)},
    }


def first_tiles(head_size: int, keys: int, backends: list[str]) -> list[tuple[str, dict[str, Any]]]:
    found = []
    for backend in map(BACKENDS.get, backends):
        if isinstance(backend, Bundled):
            with contextlib.suppress(config.Unsupported):
                found.append((backend.kernel, dataclasses.asdict(backend.ladder(_device, head_size, keys)[0])))
    return found


class Stage:
    """One workload's inputs and reference, kept while its contenders take turns."""

    def __init__(self, workload: Workload) -> None:
        self.workload = workload
        self.inputs: Inputs = workload.inputs(_device)
        self.call = Call(*self.inputs)
        self.overflow = torch.zeros(1, dtype=torch.int32, device=_device)
        self.warm: set[tuple[str, Tile | None]] = set()

    @functools.cached_property
    def references(self) -> list[check.Reference]:
        planes = self.call.query.shape[0] * self.call.query.shape[1]
        turns = range(0, SAMPLED_HEADS * (planes + 1), planes + 1)
        return [check.Reference(self.call), *(check.Reference(self.call, turn, heads=1) for turn in turns)]

    def runner(self, backend: str, tile: Tile | None) -> Callable[[], Tensor]:
        if backend == PATCHED_SAGE:
            return patched_sage.prepare(self.inputs, gpu.detect(_device))
        if tile:  # With a flag for overflow, as in a model.
            return functools.partial(direct.prepare(backend, self.call, tile).launch, self.call, self.overflow)
        query, key, value, mask, causal, scale = self.inputs
        options: dict[str, Any] = {"scale": scale, "enable_gqa": self.call.grouped, "backend": backend, "strict": True}
        return functools.partial(attention, query, key, value, mask, 0.0, causal, **options)

    def judge(self, out: Tensor, precision: str) -> float:
        if not math.isfinite(check.peak(out)):
            if check.inputs_are_bad(self.call):
                raise Rejected(UNSUPPORTED, "the inputs already hold NaN or inf, so attention is not the cause")
            raise Rejected(WRONG, "it returned NaN or inf for finite inputs")
        errors = [reference.error(out) for reference in self.references]
        for reference, error in zip(self.references, errors, strict=True):
            if not reference.allows(error, precision):
                raise Rejected(WRONG, f"it returned wrong values, off by {error:.0%}", error)
        return statistics.fmean(errors[1:])


_stage: Stage | None = None


def _trial(function: Callable[..., dict[str, Any]]) -> Callable[..., dict[str, Any]]:
    """Gives `function` its stage, and turns what goes wrong into a row's status."""

    def serve(workload: dict[str, Any], backend: str, tile: dict[str, Any] | None, **arguments: Any) -> dict[str, Any]:
        global _stage
        try:
            if _stage is None or _stage.workload != Workload(**workload):
                _stage = None  # Its memory is needed for the next.
                status.forget()  # What failed on one shape gets its chance on the next.
                _stage = Stage(Workload(**workload))
            return function(_stage, backend, Tile(**tile) if tile else None, **arguments)
        except Exception as error:
            rejection = as_rejection(error, backend, _stage.call if _stage else None)
            answer = {"rejected": rejection.status, "detail": rejection.detail, "error": rejection.error}
        return {**answer, "restart": not _device_survived()}

    return serve


@_trial
def examine(stage: Stage, backend: str, tile: Tile | None, crashed: list[str]) -> dict[str, Any]:
    for name in crashed:  # auto would race them, and go down with them.
        incidents.record(_device, incidents.Incident(name, incidents.RAISED, "crashed or hung", told=True))
    dispatch.refresh(_device)
    run = stage.runner(backend, tile)
    first_seconds = _timed(run)[0]
    stage.warm.add((backend, tile))
    before = _reset_peak()
    seconds, out = _timed(run)
    peak_bytes = None if before is None else _allocated("peak") - before
    plan = None if tile else dispatch.planned(Request(backend, strict=True), stage.call)
    return {
        "error": stage.judge(out, precision_of(backend)),
        "first_seconds": first_seconds,
        "seconds": seconds,
        "peak_bytes": peak_bytes,
        "ran": [plan.backend.name if plan else backend],
        "tile": str(plan.tile or "") if plan else "",
        "detail": plan.note if plan else "",
    }


@_trial
def time_calls(stage: Stage, backend: str, tile: Tile | None, calls: int) -> dict[str, Any]:
    run = stage.runner(backend, tile)
    if (backend, tile) not in stage.warm:  # This process has replaced one that died.
        run()
        stage.warm.add((backend, tile))
    return {"seconds": _streamed(run, calls) if calls > 1 and _device.type == "cuda" else _timed(run, calls)[0]}


def _streamed(run: Callable[[], Tensor], calls: int) -> float:
    """As in a model, the GPU is busy when the first call is made. Where it then waits for Python, that counts."""
    begun, ended = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    run()
    begun.record()
    for _ in range(calls):
        run()
    ended.record()
    trial.synchronize(_device)
    return max(begun.elapsed_time(ended) / 1e3, 1e-9) / calls


def _timed(run: Callable[[], Tensor], calls: int = 1) -> tuple[float, Tensor]:
    """By the wall clock, so that Python's share counts wherever the GPU has to wait for it."""
    trial.synchronize(_device)
    begun = perf_counter()
    for _ in range(calls - 1):
        run()
    out = run()
    trial.synchronize(_device)
    return max(perf_counter() - begun, 1e-9) / calls, out


def _reset_peak() -> int | None:
    if _device.type != "cuda":
        return None
    torch.cuda.reset_peak_memory_stats()
    return _allocated("current")


def _allocated(when: str) -> int:
    """Without the allocator's rounding, where it keeps count of that."""
    counts = torch.cuda.memory_stats()
    return counts.get(f"requested_bytes.all.{when}") or counts[f"allocated_bytes.all.{when}"]


def _device_survived() -> bool:
    try:
        trial.synchronize(_device)
        torch.cuda.empty_cache()
    except RuntimeError:
        return False
    return True
