"""Fills Triton's cache from several child processes at once. None of them touches the GPU."""

from __future__ import annotations

from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import asdict
from typing import Any

from ...kernels.configs.config import SPARSE
from ...kernels.configs.tile import Tile
from ...system import jobs
from ...system.child import ChildError, Worker
from ...system.gpu import UNKNOWN, Gpu
from .session import START_SECONDS, abort, stop_if_told_to_end
from .workload import Workload

COMPILE_SECONDS = 90
MOST_JOBS = 16


def default_jobs() -> int:
    return jobs.default_jobs(MOST_JOBS, spare_cores=2)  # The process that times needs a core to itself.


def can_compile_for(gpu: Gpu) -> bool:
    return gpu.vendor != "none" and gpu.arch != UNKNOWN and not gpu.zluda


class CompilePool:
    """Its processes start at once, so that they load torch while the session's does."""

    def __init__(self, jobs: int) -> None:
        self.jobs = jobs
        self._threads = ThreadPoolExecutor(max(jobs, 1))
        self._workers = [Worker({"TRITON_INTERPRET": None}) for _ in range(jobs)]
        self._busy: dict[Worker, Future[str | None]] = {}
        self._warm: set[Worker] = set()
        for worker in self._workers:
            self._busy[worker] = self._threads.submit(self._call, worker, "load", {})

    def __enter__(self) -> CompilePool:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        for worker, pending in self._busy.items():
            abort(worker, pending)
        self._threads.shutdown()
        for worker in self._workers:
            worker.close()

    @property
    def pending(self) -> list[Future[str | None]]:
        return [future for future in self._busy.values() if not future.done()]

    @property
    def has_room(self) -> bool:
        return self._idle() is not None

    def submit(self, workload: Workload, kernel: str, tile: Tile, gpu: Gpu) -> Future[str | None]:
        """Needs room. The result is why the tile cannot be used, or None."""
        worker = self._idle()
        assert worker is not None
        arguments = {"workload": asdict(workload), "kernel": kernel, "tile": asdict(tile)}
        self._busy[worker] = self._threads.submit(self._call, worker, "compile_tile", {**arguments, "gpu": asdict(gpu)})
        return self._busy[worker]

    def _idle(self) -> Worker | None:
        return next((each for each in self._workers if self._busy[each].done()), None)

    def _call(self, worker: Worker, function: str, arguments: dict[str, Any]) -> str | None:
        limit = COMPILE_SECONDS if worker in self._warm else START_SECONDS
        self._warm.add(worker)
        try:
            return worker.call(f"tools.harness.compile_pool:{function}", limit, **arguments)
        except ChildError as error:
            stop_if_told_to_end(error)
            if error.kind != "raised":
                self._warm.discard(worker)
            return f"compiling failed: {error}"


def load() -> None:
    """The child's side, like the function below."""
    from ...system.rocm import prepare_triton

    prepare_triton()
    from ...kernels.launcher import cross_compile

    cross_compile.settle_cache_keys()


def compile_tile(workload: dict[str, Any], kernel: str, tile: dict[str, Any], gpu: dict[str, Any]) -> str | None:
    load()
    import torch

    from ...kernels.forward import forward
    from ...kernels.launcher.compiler import Compiler
    from ...kernels.sparse import forward as sparse
    from .inputs import call_for

    target, call = Gpu(**gpu), call_for(Workload(**workload), torch.device("meta"))
    compiler = Compiler(target)
    if kernel == SPARSE:
        settings = sparse.Settings(max_error=0.1, density=0.1)
        sparse.forward(*call.tensors, call.mask, 1.0, settings, Tile(**tile), target, launch=compiler)
    else:
        forward(kernel, *call.tensors, call.mask, call.causal, call.scale or 1.0, Tile(**tile), target, launch=compiler)
    shared = max(each.metadata.shared for each in compiler.kernels)
    if shared > target.shared_memory:
        return f"needs {shared // 1024} KiB of shared memory, and this GPU has {target.shared_memory // 1024}"
    return None
