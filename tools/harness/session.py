"""The parent's side of the child process that runs calls on the GPU. A crash or a hang there costs one trial."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import asdict, dataclass
from typing import Any

from ...attention_backends.adapters.bases import turned_off
from ...attention_backends.guard import markers
from ...kernels.configs.tile import Tile
from ...system.child import ChildError, Worker
from ...system.command import pack_command
from ...system.errors import UserError
from ...system.gpu import Gpu
from .formatting import format_bytes
from .row import FAILED
from .shapes import is_named
from .workload import CPU_MOST_SCORES, Workload

START_SECONDS = 300  # Importing torch from a cold disk, under a virus scanner.
POLL_SECONDS = 0.1
TOLD_TO_END = (-1, -2, -15, 0xC000013A)  # SIGHUP, SIGINT, SIGTERM, and Windows' Ctrl+C or closed console
NO_GPU_NOTE = (
    "No NVIDIA or AMD GPU is in use. Shapes are cut small, and the bundled kernels run under Triton's interpreter: "
    "the errors are real, but the times say nothing about a GPU."
)

Checkpoint = Callable[[], None]  # Called while waiting. What it raises ends the work, and reaches the caller.


@dataclass(frozen=True)
class Contender:
    """With a tile, exactly that is launched. Without, the backend runs as it does for a model, under the guard."""

    backend: str
    tile: Tile | None = None


@dataclass(frozen=True)
class Machine:
    device: str
    gpu: Gpu
    details: dict[str, str]
    free_bytes: int
    unavailable: dict[str, str]  # backend -> why
    precisions: dict[str, str]

    @property
    def has_gpu(self) -> bool:
        return self.device != "cpu"


class Rejected(Exception):
    """A contender gave no usable result. `status` is one of a report row's."""

    def __init__(self, status: str, detail: str, error: float | None = None) -> None:
        super().__init__(detail)
        self.status, self.detail, self.error = status, detail, error


class Session:
    """`named` are the backends that the user asked for by name. Some are unavailable to anyone else."""

    def __init__(
        self, device: str | None = None, checkpoint: Checkpoint = lambda: None, named: Sequence[str] = ()
    ) -> None:
        self.checkpoint = checkpoint
        self._settings = {"device": device, "named": list(named), "off": sorted(turned_off.packages())}
        self._markers: str | None = None  # the worker's
        self._worker = Worker()
        self._thread = ThreadPoolExecutor(1)
        self._started = False
        self._crashed: dict[Workload, list[str]] = {}

    def __enter__(self) -> Session:
        try:
            self.machine = self._start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self._thread.shutdown()
        self._stop()

    def fitted(self, workloads: Sequence[Workload]) -> list[Workload]:
        """The workloads as they will run here. Refuses one that cannot, before anything is timed."""
        return [_fitted(workload, self.machine) for workload in workloads]

    def examine(self, workload: Workload, contender: Contender, limit: float) -> dict[str, Any]:
        """Two calls: the output's error, both calls' seconds, the second's peak memory, and what ran."""
        return self._trial("examine", workload, contender, limit, crashed=self._crashed.get(workload, []))

    def time(self, workload: Workload, contender: Contender, calls: int, limit: float) -> float:
        """Seconds per call, of so many back to back."""
        return self._trial("time_calls", workload, contender, limit, calls=calls)["seconds"]

    def first_tiles(self, workload: Workload, backends: Sequence[str]) -> list[tuple[str, Tile]]:
        """The kernels and tiles that the bundled ones among these backends would start with."""
        arguments = {"head_size": workload.head_size, "keys": workload.keys, "backends": list(backends)}
        found = self._call("tools.harness.stage:first_tiles", START_SECONDS, **arguments)
        return [(kernel, Tile(**tile)) for kernel, tile in found]

    def _trial(self, name: str, workload: Workload, contender: Contender, limit: float, **more: Any) -> dict[str, Any]:
        if not self._started:
            self._start()
        try:
            result = self._call(
                f"tools.harness.stage:{name}", limit, workload=asdict(workload), **asdict(contender), **more
            )
        except ChildError as error:
            stop_if_told_to_end(error)
            result = {"rejected": FAILED, "detail": str(error), "error": None, "restart": True}
        if "rejected" not in result:
            return result
        if result["restart"]:
            self._stop()
            if contender.tile is None:
                self._crashed.setdefault(workload, []).append(contender.backend)
        raise Rejected(result["rejected"], result["detail"], result["error"])

    def _start(self) -> Machine:
        try:
            found = self._call("tools.harness.stage:start", START_SECONDS, **self._settings)
        except ChildError as error:
            raise UserError(f"The measuring process did not start: {error}. Run `{pack_command('doctor')}`.") from None
        if "refusal" in found:
            raise UserError(found["refusal"])
        self._started, self._markers = True, found.pop("markers")
        return Machine(**{**found, "gpu": Gpu(**found["gpu"])})

    def _stop(self) -> None:
        self._started = False
        self._worker.close()
        if self._markers:
            markers.forgive(self._markers)

    def _call(self, function: str, limit: float, **arguments: Any) -> Any:
        pending = self._thread.submit(self._worker.call, function, limit, **arguments)
        try:
            done = False
            while not done:
                done = bool(wait([pending], POLL_SECONDS).done)
                self.checkpoint()  # Also at the end: Ctrl+C ends the child too, which is no fault of the contender.
            return pending.result()
        except BaseException:
            abort(self._worker, pending)
            self._stop()
            raise


def stop_if_told_to_end(error: ChildError) -> None:
    """Closing ComfyUI ends its children too, which is no fault of what they were running."""
    if error.exit_code in TOLD_TO_END:
        raise UserError("A measuring process was stopped from outside. Start again to go on.") from None


def abort(worker: Worker, pending: Future[Any]) -> None:
    while not pending.done():  # Again and again, since the process may not exist yet.
        worker.interrupt()
        wait([pending], POLL_SECONDS)


def _fitted(workload: Workload, machine: Machine) -> Workload:
    if machine.has_gpu:
        needed = workload.input_bytes + workload.query_bytes
        if needed > machine.free_bytes:
            raise UserError(
                f"{workload.name} cannot fit: Q, K, V and the output take {format_bytes(needed)}, and "
                f"{machine.gpu.name} has {format_bytes(machine.free_bytes)} free. Choose a smaller shape, "
                "or close what else uses the GPU."
            )
        return workload
    if workload.capture or is_named(workload):
        return workload.cut_for_cpu()
    if workload.scores > CPU_MOST_SCORES:
        raise UserError(
            f"{workload.name} cannot fit without a GPU: batch × heads × queries × keys is {workload.scores:,}, "
            f"and the limit here is {CPU_MOST_SCORES:,}. Give a smaller shape, or a named one, which is cut to size."
        )
    return workload
