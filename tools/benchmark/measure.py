"""The benchmark on shapes and captures."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_COMPLETED, wait
from typing import Any

from ...system.errors import UserError
from ..harness.compile_pool import CompilePool, can_compile_for, default_jobs
from ..harness.lineup import asked_for, entrant, for_random_inputs
from ..harness.row import Row
from ..harness.session import NO_GPU_NOTE, POLL_SECONDS, Checkpoint, Contender, Session
from ..harness.timing import race
from ..harness.workload import Workload
from .report import Case, Report

DEFAULT_SHAPES = "sd15, sdxl, flux"
DEFAULT_SECONDS, MOST_SECONDS = 0.3, 60.0
INTERRUPTED = "Interrupted"
SPARSE_ON_SHAPE = (
    "Shapes are filled with random numbers, so sparse attention runs at a fixed density, and its error means nothing. "
    "Judge that on a model or a capture."
)
SPARSE_ON_CAPTURE = "sparse_triton groups and measures on every call here. In a model it does so once in several steps."
ALLOWANCE_SECONDS = 240  # for one backend's first call; auto may have several kernels to compile

Progress = Callable[[float, str], None]  # the share that is done, and what is going on


def measure(
    workloads: Sequence[Workload],
    backends: Sequence[str],
    seconds: float = DEFAULT_SECONDS,
    lowest_precision: str = "int8",
    device: str | None = None,
    progress: Progress = lambda share, doing: None,
    checkpoint: Checkpoint = lambda: None,
    jobs: int | None = None,
) -> Report:
    """Time each backend for about `seconds` on each workload. With `jobs` 1 nothing is compiled ahead.

    After Ctrl+C, the report holds the workloads that were finished.
    """
    if not workloads:
        raise UserError(f"No shape was given. Try {DEFAULT_SHAPES}.")
    if not 0 < seconds <= MOST_SECONDS:
        raise UserError(f"The seconds per backend must be above 0 and at most {MOST_SECONDS:g}, not {seconds}.")
    progress(0, "starting")
    jobs = min(default_jobs() if jobs is None else jobs, len(workloads) * len(backends))
    with (
        CompilePool(jobs if jobs > 1 and device != "cpu" else 0) as pool,
        Session(device, checkpoint, asked_for(backends)) as session,
    ):
        machine = session.machine
        workloads = session.fitted(workloads)
        present = [name for name in backends if entrant(name).backend not in machine.unavailable]
        notes = [] if machine.has_gpu else [NO_GPU_NOTE]
        if any(machine.precisions[entrant(name).backend] == "sparse" for name in present):
            notes += dict.fromkeys(SPARSE_ON_CAPTURE if each.capture else SPARSE_ON_SHAPE for each in workloads)
        cases: list[Case] = []

        def advance(share: float, doing: str) -> None:
            progress((len(cases) + share) / len(workloads), f"{workloads[len(cases)].name}: {doing}")

        try:
            if pool.jobs and can_compile_for(machine.gpu):
                progress(0, "compiling")
                if _compile_ahead(pool, session, workloads, present):
                    notes.append("The pack's kernels were compiled ahead, which their warm-up does not include.")
            pool.close()
            for workload in workloads:
                names = present if workload.capture else for_random_inputs(present)
                rows = {Contender(name): Row(name, machine.precisions[entrant(name).backend]) for name in names}
                race(session, workload, rows, seconds, ALLOWANCE_SECONDS, advance)
                cases.append(Case(workload.name, workload.describe(), list(rows.values()), workload.sizes()))
        except KeyboardInterrupt:
            if not cases:
                raise
            notes.append(f"{INTERRUPTED} after {len(cases)} of {len(workloads)} shapes.")
    unavailable = {name: machine.unavailable[entrant(name).backend] for name in backends if name not in present}
    return Report("shapes", machine.details, cases, unavailable, notes, lowest_precision)


def _compile_ahead(pool: CompilePool, session: Session, workloads: Sequence[Workload], backends: Sequence[str]) -> bool:
    """Only to save time: whatever fails here fails again in its own row, where it is reported."""
    variants: dict[tuple[Any, ...], Workload] = {}
    for workload in workloads:
        kind = workload.dtype, workload.head_size, workload.masking, workload.capture
        for kernel, tile in session.first_tiles(workload, backends):
            variants[kernel, tile, kind] = workload
    waiting = list(variants.items())
    while waiting or (variants and pool.pending):
        while waiting and pool.has_room:
            (kernel, tile, _), workload = waiting.pop(0)
            pool.submit(workload, kernel, tile, session.machine.gpu)
        wait(pool.pending, POLL_SECONDS, FIRST_COMPLETED)
        session.checkpoint()
    return bool(variants)
