"""The child's side of a session: makes the inputs, runs calls, and judges and times them."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import importlib
import math
import os
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ...attention_backends import attention, dispatch, status
from ...attention_backends.adapters.bases import turned_off
from ...attention_backends.adapters.bases.bundled import Bundled
from ...attention_backends.backend import TOLERANCES, Tolerance
from ...attention_backends.calls import timer
from ...attention_backends.function import unguarded
from ...attention_backends.guard import checked_launch, incidents, markers, staleness
from ...attention_backends.guard.incident import RAISED, Incident
from ...attention_backends.guard.verdict import judge
from ...attention_backends.names import BACKEND_NAMES, DEFAULT_MAX_ERROR, SPARSE_NAME
from ...attention_backends.plan import Plan, Request
from ...attention_backends.registry import BACKENDS
from ...kernels.configs import config
from ...kernels.configs.tile import Tile
from ...kernels.sparse import Pattern
from ...system import gpu, rocm
from ...system.errors import UserError
from . import patched_sage, sparse_peers
from .inputs import call_for
from .lineup import PATCHED_SAGE, SPARSE_PEERS, entrant, precision_of
from .machine import find_device, machine_details, unavailable
from .rejections import as_rejection
from .row import UNSUPPORTED, WRONG
from .session import Rejected
from .workload import Workload

# A tile of the sparse kernel is timed at a usual density. It is judged at one that leaves random inputs little error.
TIMED_DENSITY, JUDGED_DENSITY, JUDGED_TOLERANCE = 0.1, 0.98, Tolerance(0.3, 0.3)

_device = torch.device("cpu")


def start(device: str | None, named: list[str], off: list[str]) -> dict[str, Any]:
    global _device
    turned_off.inherit(off)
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
    dispatch.CHECK_EVERY = sys.maxsize  # A model's calls never wait for that check, and outputs are judged here.
    rocm.prepare_triton()
    if BACKENDS["fa2_triton"].why_unavailable(_device) is None:
        importlib.import_module("...kernels.launcher.cross_compile", __package__).settle_cache_keys()
    return {
        "device": str(_device),
        "gpu": dataclasses.asdict(gpu.detect(_device)),
        "details": machine_details(_device),
        "free_bytes": free_bytes,
        "unavailable": unavailable(_device, named) | patched_sage.unavailable() | sparse_peers.unavailable(_device),
        "markers": markers.own_prefix(incidents.marker_folder(_device)),
        "precisions": {name: precision_of(name) for name in (*BACKEND_NAMES, PATCHED_SAGE, *SPARSE_PEERS)},
    }


def first_tiles(head_size: int, keys: int, backends: list[str]) -> list[tuple[str, dict[str, Any]]]:
    found = []
    for backend in map(BACKENDS.get, backends):
        if isinstance(backend, Bundled) and backend.kernel in config.DENSE_KERNELS:
            with contextlib.suppress(config.NoTiles):
                found.append((backend.kernel, dataclasses.asdict(backend.ladder(_device, head_size, keys)[0])))
    return found


class Stage:
    """One workload's inputs, kept while its contenders take turns."""

    def __init__(self, workload: Workload) -> None:
        self.workload = workload
        self.call = call_for(workload, _device)
        self.overflow = torch.zeros(1, dtype=torch.int32, device=_device)
        self._patterns: dict[float, Pattern] = {}  # by density
        self.warm: set[tuple[str, Tile | None]] = set()

    def runner(self, backend: str, tile: Tile | None, density: float = TIMED_DENSITY) -> Callable[[], Tensor]:
        call = self.call
        if backend == PATCHED_SAGE:
            return patched_sage.prepare(call, gpu.detect(_device))
        if backend in SPARSE_PEERS:
            return functools.partial(sparse_peers.run, backend, call)
        if tile and backend == SPARSE_NAME:
            return self._sparse_runner(tile, density)
        if tile:  # With a flag for overflow, as in a model.
            return functools.partial(unguarded.prepare(backend, call, tile).launch, call, self.overflow)
        options: dict[str, Any] = {"scale": call.scale, "enable_gqa": call.grouped, "strict": True}
        options |= entrant(backend)._asdict()
        return functools.partial(attention, *call.tensors, call.mask, 0.0, call.causal, **options)

    def _sparse_runner(self, tile: Tile, density: float) -> Callable[[], Tensor]:
        """As in a model, only the first call sorts the tokens into blocks."""
        from ...kernels.sparse.forward import Settings, forward

        call, settings, target = self.call, Settings(DEFAULT_MAX_ERROR, density), gpu.detect(_device)

        def run() -> Tensor:
            pattern = self._patterns.get(density)
            result = forward(
                *call.tensors, call.mask, call.softmax_scale, settings, tile, target, self.overflow, pattern
            )
            self._patterns[density] = result.pattern
            return result.out

        return run

    def error_of(self, out: Tensor, backend: str, plan: Plan | None) -> float:
        """The mean over the heads. Raises Rejected."""
        ran = plan.backend if plan and not plan.doubts else BACKENDS.get(backend)
        tolerance = ran.tolerance(self.call) if ran else TOLERANCES[precision_of(backend)]
        verdict = judge(self.call, out, JUDGED_TOLERANCE if backend == SPARSE_NAME and not plan else tolerance)
        if verdict.bad_inputs:
            raise Rejected(UNSUPPORTED, "the inputs already hold NaN or inf, so attention is not the cause")
        if verdict.cause:
            raise Rejected(WRONG, f"it {verdict.what}", verdict.error)
        return math.nan if verdict.mean_error is None else verdict.mean_error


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
        incidents.record(_device, Incident(name, RAISED, "crashed or hung", told=True))
    staleness.drop_stale_plans(_device)
    run = stage.runner(backend, tile)
    with contextlib.ExitStack() as precautions:
        if tile:  # Without one, the guard sees to this.
            precautions.enter_context(checked_launch.marked(unguarded.prepare(backend, stage.call, tile), stage.call))
        first_seconds = timer.seconds_per_call(run, _device)
    stage.warm.add((backend, tile))
    before = _reset_peak()
    outputs: list[Tensor] = []
    seconds = timer.seconds_per_call(lambda: outputs.append(run()), _device)
    peak_bytes = None if before is None else _allocated("peak") - before
    if tile and backend == SPARSE_NAME:
        outputs[0] = stage.runner(backend, tile, JUDGED_DENSITY)()
    plan = None if tile else dispatch.planned(Request(**entrant(backend)._asdict(), strict=True), stage.call)
    return {
        "error": stage.error_of(outputs[0], backend, plan),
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
    return {"seconds": timer.seconds_per_call(run, _device, calls)}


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
        timer.synchronize(_device)
        torch.cuda.empty_cache()
    except RuntimeError:
        return False
    return True
