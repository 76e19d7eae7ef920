"""Tries torch, Triton and each backend for real, in child processes with a time limit."""

from __future__ import annotations

import contextlib
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass, replace
from typing import Any

from ...system.child import ChildError, Worker
from ...system.gpu import Gpu
from .faults.radeon import EXPERIMENTAL_AOTRITON
from .snapshot import FAILED, Proof, Snapshot, Trials

DEFAULT_SECONDS = 120  # The first import of torch alone can take a minute behind a virus scanner.
LONGEST_SECONDS = 3600
POLL_SECONDS = 0.2
PROBES = "tools.doctor.probes"
PROOFS = "tools.doctor.proof"  # By name only: importing it loads torch.


def _ignore(step: str) -> None:
    pass


@dataclass(frozen=True)
class Runner:
    """`on_wait` hears the step's name at its start and while it runs, and may raise to stop the trials."""

    seconds: float = DEFAULT_SECONDS
    on_wait: Callable[[str], None] = _ignore

    def call(self, worker: Worker, step: str, function: str, **arguments: Any) -> Any:
        self.on_wait(step)
        with ThreadPoolExecutor(1) as pool:
            result = pool.submit(worker.call, function, self.seconds, **arguments)
            try:
                while wait([result], POLL_SECONDS).not_done:
                    self.on_wait(step)
            except BaseException:
                worker.interrupt()
                raise
            return result.result()

    def error_of(self, worker: Worker, step: str, function: str, **arguments: Any) -> str:
        try:
            self.call(worker, step, function, **arguments)
        except ChildError as error:
            worker.close()
            return _with_last_words(error)
        return ""

    def prove(self, worker: Worker, backend: str) -> Proof:
        try:
            proof = Proof(backend, **self.call(worker, backend, f"{PROOFS}:prove", backend=backend))
        except ChildError as error:
            proof = Proof(backend, FAILED, str(error).strip().splitlines()[0], f"{error}\n{error.output}")
        if proof.status == FAILED:
            worker.close()  # A GPU error sticks to its process, and would fail every backend after it.
        return proof


def run_trials(snapshot: Snapshot, runner: Runner) -> Trials:
    if snapshot.torch is None:
        return Trials()
    trials = try_packages(snapshot, runner)
    return trials if trials.torch_error else try_backends(snapshot, trials, runner)


def find_gpus(runner: Runner) -> Trials:
    with Worker() as worker:
        return _try_torch(worker, runner)


def _try_torch(worker: Worker, runner: Runner) -> Trials:
    try:
        distributed = runner.call(worker, "torch", f"{PROBES}:import_torch")
    except ChildError as error:
        return Trials(torch_error=_with_last_words(error))
    try:
        gpus = tuple(Gpu(**fields) for fields in runner.call(worker, "GPU", f"{PROBES}:list_gpus"))
    except ChildError as error:
        return Trials(no_gpu_reason=str(error), distributed=distributed)
    return Trials(gpus=gpus, distributed=distributed)


def try_packages(snapshot: Snapshot, runner: Runner) -> Trials:
    # With an empty cache, Triton has to show that its compiler works today.
    with _empty_cache() as worker:
        trials = _try_torch(worker, runner)
        if trials.torch_error:
            return trials
        if trials.gpus:
            trials = replace(trials, kernel_error=runner.error_of(worker, "GPU", f"{PROBES}:run_torch_kernel"))
        if snapshot.triton:
            error = runner.error_of(worker, "Triton", f"{PROBES}:start_triton", on_gpu=bool(trials.gpus))
            trials = replace(trials, triton_error=error)
        if snapshot.flash and snapshot.flash.extension:
            error = runner.error_of(worker, "flash_attn", f"{PROBES}:load_flash_extension")
            trials = replace(trials, flash_extension_error=error)
    return trials


def try_backends(snapshot: Snapshot, trials: Trials, runner: Runner) -> Trials:
    with Worker() as worker:
        try:
            names = runner.call(worker, "backends", f"{PROOFS}:backend_names")
        except ChildError as error:
            return replace(trials, proofs=(Proof("all backends", FAILED, str(error), error.output),))
        trials = replace(trials, proofs=tuple(runner.prove(worker, name) for name in names))

    # Two causes show only when a second try without them works.
    suspect = next((proof.name for proof in trials.proofs if proof.status == FAILED and "triton" in proof.name), None)
    if suspect and not trials.triton_error:
        with _empty_cache() as worker:
            trials = replace(trials, cured_by_empty_cache=suspect if runner.prove(worker, suspect).works else "")
    flash = trials.proof("sdpa_flash")
    if (
        snapshot.rocm
        and trials.gpus
        and flash
        and not flash.works
        and snapshot.environment.get(EXPERIMENTAL_AOTRITON) != "1"
    ):
        with Worker({EXPERIMENTAL_AOTRITON: "1"}) as worker:
            trials = replace(trials, needs_experimental_aotriton=runner.prove(worker, flash.name).works)
    return trials


@contextlib.contextmanager
def _empty_cache() -> Iterator[Worker]:
    folder = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
    with folder as cache, Worker({"TRITON_CACHE_DIR": cache}) as worker:
        yield worker


def _with_last_words(error: ChildError) -> str:
    """A compiler's complaint, or a crash's, comes before the error itself."""
    last_words = [] if error.kind == "raised" else error.output.strip().splitlines()[-3:]
    return "\n".join([*last_words, str(error).strip()])
