"""The compile check: builds a config's kernels for a named GPU in child processes, which a compiler may crash."""

from __future__ import annotations

import dataclasses
import queue
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

from ...kernels.configs.config import SPARSE
from ...kernels.configs.tile import Tile
from ...system.child import ChildError, Worker, describe_compile_failure
from ...system.gpu import Gpu, named
from ...system.tritons import COMPILING_ENVIRONMENT
from .cases import Case
from .resources import Resources, inspect

# One target for each way that a family's members compile or differ in shared memory. gfx908 is in no family.
TARGETS = {
    "rdna2": ("gfx1030",),
    "rdna3": ("gfx1100", "gfx1103"),
    "rdna3_5": ("gfx1151", "gfx1150"),
    "rdna4": ("gfx1201",),
    "cdna": ("gfx90a", "gfx942", "gfx950"),
    "turing": ("sm75", "sm70"),
    "ampere": ("sm86",),
    "ada": ("sm89",),
    "hopper": ("sm90",),
    "blackwell": ("sm100",),
    "rtx50": ("sm120",),
    "unknown": ("gfx908",),
}
SECONDS_PER_CASE = 600
CHILD_ENVIRONMENT = {**COMPILING_ENVIRONMENT, "OMP_NUM_THREADS": "1"}
HEADS = 2


@dataclass(frozen=True)
class Outcome:
    arch: str
    case: Case
    kernels: list[Resources]  # in order of launch, so attention is last; empty if the compiler failed
    faults: list[str]


def check(work: Sequence[tuple[Gpu, Case]], jobs: int) -> Iterator[Outcome]:
    """Compile the cases, `jobs` at a time, and yield their outcomes in order."""
    workers = [Worker(CHILD_ENVIRONMENT) for _ in range(jobs)]
    idle: queue.SimpleQueue[Worker] = queue.SimpleQueue()
    for worker in workers:
        idle.put(worker)

    def check_on_idle_worker(item: tuple[Gpu, Case]) -> Outcome:
        worker = idle.get()
        try:
            return check_case(worker, *item)
        finally:
            idle.put(worker)

    pool = ThreadPoolExecutor(jobs)
    try:
        yield from pool.map(check_on_idle_worker, work)
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
        for worker in workers:
            worker.interrupt()
        pool.shutdown()
        for worker in workers:
            worker.close()


def check_case(worker: Worker, gpu: Gpu, case: Case) -> Outcome:
    try:
        found = worker.call(
            "tools.verify.compiling:compile_case", SECONDS_PER_CASE, arch=gpu.arch, **dataclasses.asdict(case)
        )
    except ChildError as error:
        return Outcome(gpu.arch, case, [], [describe_compile_failure(error)])
    kernels = [Resources(**fields) for fields in found]
    faults = [f"{kernel.name} {fault}" for kernel in kernels for fault in kernel.faults]
    if case.must_not_spill(gpu):
        hot = kernels[-1:] if case.kernel == SPARSE else kernels
        faults += [f"{kernel.name} spills {kernel.spills} registers" for kernel in hot if kernel.spills]
    return Outcome(gpu.arch, case, kernels, faults)


def compile_case(arch: str, tile: dict[str, Any], **fields: Any) -> list[dict[str, Any]]:
    """The child's side: make the call through the real launcher, on tensors that have no memory."""
    import torch

    from ...kernels.forward import forward
    from ...kernels.launcher.compiler import Compiler
    from ...kernels.sparse import forward as sparse
    from ...kernels.sparse.attention import attend_sparse

    gpu, case = named(arch), Case(tile=Tile(**tile), **fields)
    dtype = {"fp16": torch.float16, "bf16": torch.bfloat16}[case.dtype]
    keys = case.keys - (case.mask == "ragged" and case.keys % 8 == 0)
    batches = -(-(2**31) // (keys * HEADS * case.head_size)) if case.over_2gb else 1
    with torch.device("meta"):
        tokens = torch.empty(batches, keys, HEADS, case.head_size, dtype=dtype).transpose(1, 2)
        mask = {
            "none": None,
            "padding": torch.empty(batches, 1, 1, keys, dtype=torch.bool),
            "additive": torch.empty(1, 1, keys, keys, dtype=dtype),
            "bias": torch.empty(batches, 1, 1, keys, dtype=dtype),
            "ragged": torch.empty(1, 1, keys, keys, dtype=torch.bool),
        }[case.mask]
        overflow = torch.empty(1, dtype=torch.int32)
    compiler = Compiler(gpu)

    def compile_sparse(kernel: Any, *launch: Any) -> None:
        if kernel is attend_sparse or not case.last_only:
            compiler(kernel, *launch)

    if case.kernel == SPARSE:
        settings = sparse.Settings(max_error=0.1)
        sparse.forward(tokens, tokens, tokens, mask, 1.0, settings, case.tile, gpu, overflow, None, compile_sparse)
    else:
        forward(case.kernel, tokens, tokens, tokens, mask, False, 1.0, case.tile, gpu, overflow, compiler)
    return [dataclasses.asdict(inspect(kernel, gpu)) for kernel in compiler.kernels]
