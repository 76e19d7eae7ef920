"""A whole build of the kernels: check, generate, compile, prove and store. Nothing is stored until all has passed."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import BinaryIO

from ....kernels.composable import code_objects
from ....kernels.composable.code_objects import CodeObject
from ....system.rocm_sdks import RocmSdk
from ...doctor.findings import worst_first
from ...doctor.snapshot import Snapshot
from ...doctor.windows_tools import developer_environment
from .. import preflight, resources
from ..build import Outcome, failure, open_log
from ..plan import Plan, Step, fetching_steps
from ..request import GIB, Request
from ..runner import run_step, run_together
from . import check, compiler, instances, probe, source

FOLDER_NAME = "kernels"  # for every card and torch: the source is the same
DISK_BYTES = GIB
KEPT = "The kernels that were there before, if any, stay in use."


@dataclass(frozen=True)
class Job:
    arch: str
    instance: instances.Instance
    stem: Path  # of its source, listing and code object


def make_plan(request: Request, snapshot: Snapshot) -> Plan:
    """The steps up to the generated sources, on which the rest depends."""
    tree, msvc = source.tree(request), snapshot.windows_tools and snapshot.windows_tools.msvc
    steps = (
        [] if request.checkout else fetching_steps("Composable Kernel", source.UPSTREAM, source.PINNED_REVISION, tree)
    )
    steps += [
        source.generating_step(tree, arch, snapshot.python.start, request.output / arch) for arch in request.archs
    ]
    return Plan({}, (), msvc.vcvars if msvc else None, tuple(steps))


def build(
    request: Request, variants: Sequence[str], snapshot: Snapshot, plan: Plan, dry_run: bool, say: Callable[[str], None]
) -> Outcome:
    findings, sdk = list(compiler.missing_tools(snapshot)), compiler.find(snapshot)
    if request.checkout is None and "git" not in snapshot.programs:
        findings.append(preflight.NO_GIT.found(snapshot))
    if (free := resources.free_disk(request.folder)) < DISK_BYTES:
        findings.append(
            preflight.NO_SPACE.found(snapshot, f"{free / GIB:.1f} GiB free for {request.folder}, of 1 wanted")
        )
    if sdk and not findings:
        msvc = snapshot.windows_tools and snapshot.windows_tools.msvc
        environment = developer_environment(msvc) if msvc else dict(os.environ)
        findings = compiler.trial(sdk, request.archs, snapshot, environment)
    if findings or sdk is None:
        return Outcome(False, "Nothing was built. Mend the above, and run this again.", worst_first(findings))
    if dry_run:
        return Outcome(True, f"The compiler of {sdk.root} is ready. Nothing was built, since this is a dry run.")

    try:
        with open_log(request, say) as log:
            if failed := next((step for step in plan.steps if not run_step(step, environment, log, say)), None):
                return _failure(failed, request, snapshot)
            jobs = _jobs(request, variants)
            if failed := _compile(jobs, request, sdk, environment, log, say):
                return _failure(failed, request, snapshot)
        return _prove_and_store(jobs, request, snapshot, say)
    except source.Unfit as reason:
        way_out = "Leave out --source to build the pinned revision." if request.checkout else "Update the pack."
        return Outcome(False, f"This source does not fit: {reason}. {way_out} {KEPT}", log=str(request.log))
    except check.WrongKernel as fault:
        return Outcome(False, f"These kernels fail on the card: {fault}. {KEPT}", log=str(request.log))


def _jobs(request: Request, variants: Sequence[str]) -> list[Job]:
    jobs = []
    for arch in request.archs:
        for instance in instances.choose((request.output / arch).glob("*.cpp"), variants):
            jobs.append(job := Job(arch, instance, request.output / f"{arch}-{instance.name}"))
            probed = probe.with_probe(instance.path.read_text(encoding="utf-8"))
            job.stem.with_suffix(".hip").write_text(probed, encoding="utf-8")
    return jobs


def _compile(
    jobs: Sequence[Job],
    request: Request,
    sdk: RocmSdk,
    environment: Mapping[str, str],
    log: BinaryIO,
    say: Callable[[str], None],
) -> Step | None:
    """The step that failed."""
    tree, compiling, linking = source.tree(request), [], []
    for job in jobs:
        command = compiler.compiling(sdk, job.arch, job.stem, source.compiler_options(tree, job.arch))
        compiling.append(Step(f"Compiling {job.stem.name}", command))
        linking.append(Step(f"Linking {job.stem.name}", compiler.linking(sdk, job.arch, job.stem)))
    say(f"Compiling {len(jobs)} kernels, {min(request.jobs, len(jobs))} at a time...")
    if failed := run_together(compiling, request.jobs, environment, log):
        return failed
    say("Linking them...")
    return run_together(linking, request.jobs, environment, log)


def _failure(failed: Step, request: Request, snapshot: Snapshot) -> Outcome:
    log = request.log.read_text(encoding="utf-8", errors="replace")
    if "Unsupported device target" in log or "unrecognized arguments: --targets" in log:
        raise source.Unfit(f"it is too old to generate kernels for {failed.title.split()[-1]}")
    if complaint := probe.complaint(log):
        raise source.Unfit(f"its kernels are not declared as the pack expects ({complaint})")
    outcome = failure(failed, request, snapshot)
    return replace(outcome, message=f"{outcome.message}\n{KEPT}")


def _prove_and_store(jobs: Sequence[Job], request: Request, snapshot: Snapshot, say: Callable[[str], None]) -> Outcome:
    origin = source.revision(source.tree(request))
    built: dict[str, list[CodeObject]] = {arch: [] for arch in request.archs}
    for job in jobs:
        listing = job.stem.with_suffix(".s").read_text(encoding="utf-8", errors="replace")
        built[job.arch].append(probe.read(job.instance, listing, job.stem.with_suffix(".hsaco").read_bytes(), origin))
    gpus, errors = snapshot.trials.gpus if snapshot.trials else (), {}
    for index, gpu in enumerate(gpus):
        if gpu.arch in built and gpu.arch not in errors:
            say(f"Checking them on {gpu.name}...")
            errors[gpu.arch] = check.check_results(built[gpu.arch], f"cuda:{index}")
    for arch, kernels in built.items():
        code_objects.save(arch, kernels)

    error = max(errors.values(), default=None)
    sentences = [f"Built {len(jobs)} kernels for {', '.join(built)}, and stored them in {code_objects.store().path}."]
    if errors:
        sentences.append(f"Their attention matches the reference (relative error {error:.1e}).")
    if unchecked := [arch for arch in built if arch not in errors]:
        sentences.append(f"No {' or '.join(unchecked)} is here, so the guard checks those at their first use.")
    sentences.append("Restart ComfyUI: flash_ck then runs them, and auto races them.")
    paths = [str(job.stem.with_suffix(".hsaco")) for job in jobs]
    return Outcome(True, " ".join(sentences), error=error, log=str(request.log), kernels=paths)
