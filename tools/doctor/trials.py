"""Tries torch, Triton and each backend for real, in child processes with a time limit."""

from __future__ import annotations

import contextlib
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass, replace
from typing import Any

from ...attention_backends.adapters.bases import turned_off
from ...attention_backends.guard import markers
from ...system.child import ChildError, Worker
from ...system.gpu import Gpu, unlike_places
from .faults.radeon import EXPERIMENTAL_AOTRITON
from .snapshot import FAILED, Proof, Snapshot, Trials

DEFAULT_SECONDS = 120  # The first import of torch alone can take a minute behind a virus scanner.
LONGEST_SECONDS = 3600
POLL_SECONDS = 0.2
TIMED_OUT = "timed out"
PROBES = "tools.doctor.probes"
PROOFS = "tools.doctor.backend_check"  # By name only: importing it loads torch.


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

    def attempt(self, worker: Worker, trials: Trials, step: str, probe: str, error_field: str) -> Trials:
        """The trials, with this probe's error in that field."""
        try:
            self.call(worker, step, f"{PROBES}:{probe}")
        except ChildError as error:
            worker.close()
            return self.failed(trials, step, error, error_field)
        return trials

    def failed(self, trials: Trials, step: str, error: ChildError, error_field: str) -> Trials:
        if error.kind == TIMED_OUT:  # A slow disk or a virus scanner does that to a sound package.
            return replace(trials, unanswered=(*trials.unanswered, step))
        changes: dict[str, Any] = {error_field: _with_last_words(error)}
        return replace(trials, **changes)

    def prove(self, worker: Worker, backend: str, index: int = 0) -> Proof:
        name = f"{backend} on cuda:{index}" if index else backend
        arguments = {"backend": backend, "index": index, "off": sorted(turned_off.packages())}
        try:
            with contextlib.ExitStack() as afterwards:
                # A worker's marker is to count only if this process goes down with it.
                afterwards.callback(markers.forgive, self.call(worker, name, f"{PROOFS}:marker_prefix", index=index))
                proof = Proof(name, **self.call(worker, name, f"{PROOFS}:prove", **arguments))
        except ChildError as error:
            proof = Proof(name, FAILED, str(error).strip().splitlines()[0], f"{error}\n{error.output}")
            proof = replace(proof, timed_out=error.kind == TIMED_OUT)
        if proof.status == FAILED:
            worker.close()  # A GPU error sticks to its process, and would fail every backend after it.
        return proof


def run_trials(snapshot: Snapshot, runner: Runner) -> Trials:
    if snapshot.torch is None:
        return Trials()
    trials = replace(try_packages(snapshot, runner), seconds=runner.seconds)
    return trials if _stopped_at_torch(trials) else try_backends(snapshot, trials, runner)


def _stopped_at_torch(trials: Trials) -> bool:
    return bool(trials.torch_error) or not {"torch", "GPU"}.isdisjoint(trials.unanswered)


def find_gpus(runner: Runner) -> Trials:
    with Worker() as worker:
        return _try_torch(worker, runner)


def _try_torch(worker: Worker, runner: Runner) -> Trials:
    try:
        distributed = runner.call(worker, "torch", f"{PROBES}:import_torch")
    except ChildError as error:
        return runner.failed(Trials(), "torch", error, "torch_error")
    try:
        gpus = tuple(Gpu(**fields) for fields in runner.call(worker, "GPU", f"{PROBES}:list_gpus"))
    except ChildError as error:
        return runner.failed(Trials(distributed=distributed), "GPU", error, "no_gpu_reason")
    return Trials(gpus=gpus, distributed=distributed)


def try_packages(snapshot: Snapshot, runner: Runner) -> Trials:
    # With an empty cache, Triton has to show that its compiler works today.
    with _empty_cache() as worker:
        trials = _try_torch(worker, runner)
        if _stopped_at_torch(trials):
            return trials
        if trials.gpus:
            trials = runner.attempt(worker, trials, "GPU", "run_torch_kernel", "kernel_error")
        if snapshot.triton:
            trials = runner.attempt(worker, trials, "Triton", "import_triton", "triton_error")
        if trials.gpus and snapshot.compiler_users and not trials.triton_error:
            trials = runner.attempt(worker, trials, "Triton's C helper", "compile_tritons_helper", "helper_error")
        if snapshot.flash and snapshot.flash.extension:
            trials = runner.attempt(worker, trials, "flash_attn", "load_flash_extension", "flash_extension_error")
    return trials


def try_backends(snapshot: Snapshot, trials: Trials, runner: Runner) -> Trials:
    with Worker() as worker:
        try:
            names = runner.call(worker, "backends", f"{PROOFS}:backend_names")
        except ChildError as error:
            proof = Proof("all backends", FAILED, str(error), error.output, error.kind == TIMED_OUT)
            return replace(trials, proofs=(proof,))
        trials = replace(trials, proofs=tuple(runner.prove(worker, name) for name in names))
        with contextlib.suppress(ChildError):  # Whatever stops this has failed the backends too.
            trials = replace(trials, set_aside=runner.call(worker, "backends set aside", f"{PROBES}:list_set_aside"))

    # Two causes show only when a second try without them works.
    failed = [proof for proof in trials.proofs if proof.status == FAILED and not proof.timed_out]
    if suspect := next((proof.name for proof in failed if "triton" in proof.name), None):
        with _empty_cache() as worker:
            trials = replace(trials, cured_by_empty_cache=suspect if runner.prove(worker, suspect).works else "")
    flash = trials.proof("sdpa_flash")
    if (
        snapshot.rocm
        and trials.gpus
        and flash
        and not (flash.works or flash.timed_out)
        and snapshot.environment.get(EXPERIMENTAL_AOTRITON) != "1"
    ):
        with Worker({EXPERIMENTAL_AOTRITON: "1"}) as worker:
            trials = replace(trials, needs_experimental_aotriton=runner.prove(worker, flash.name).works)
    for index in unlike_places(trials.gpus)[1:]:
        with Worker() as worker:
            trials = replace(trials, proofs=(*trials.proofs, *(runner.prove(worker, name, index) for name in names)))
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
