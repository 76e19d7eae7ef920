"""A whole build: check, compile, prove, and say how to install."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import BinaryIO

from ...system.errors import UserError
from ...system.text import read_blocks
from ..doctor import remedies
from ..doctor.findings import Finding, worst_first
from ..doctor.logs import LOG_LIMIT_BYTES, examine_log
from ..doctor.snapshot import Snapshot
from ..doctor.windows_tools import developer_environment
from . import preflight, resources, wheel_check
from .plan import Plan, Step
from .request import COMPOSABLE_KERNEL, TRITON, Request
from .runner import run_step

_ERROR_LINE = re.compile(r"^[^\n]{0,300}?(?:\berror\b[ :]|fatal: |\wError: )[^\n]{0,200}", re.MULTILINE)


@dataclass(frozen=True)
class Outcome:
    ok: bool
    message: str
    findings: list[Finding] = field(default_factory=list)
    wheels: list[str] = field(default_factory=list)
    error: float | None = None  # against the reference; None where no such card is here
    install: list[str] = field(default_factory=list)
    log: str | None = None
    kernels: list[str] = field(default_factory=list)  # with --kernels, the code objects


def build(request: Request, snapshot: Snapshot, plan: Plan, dry_run: bool, say: Callable[[str], None]) -> Outcome:
    findings = [
        *preflight.check_checkout(request, snapshot),
        *preflight.check_machine(request, snapshot, resources.free_disk(request.source)),
    ]
    if not findings:
        msvc = snapshot.windows_tools.msvc if snapshot.windows_tools and plan.vcvars else None
        environment = plan.environment(developer_environment(msvc) if msvc else os.environ)
        if request.backend == COMPOSABLE_KERNEL:
            findings = preflight.check_compiler(request, snapshot, environment)
    if findings:
        return Outcome(False, "Nothing was built. Mend the above, and run this again.", worst_first(findings))
    if dry_run:
        return Outcome(True, "The toolchain is ready. Nothing was built, since this is a dry run.")
    return _compile(request, snapshot, plan, environment, say) or _prove(request, snapshot, say)


def _compile(
    request: Request, snapshot: Snapshot, plan: Plan, environment: Mapping[str, str], say: Callable[[str], None]
) -> Outcome | None:
    """None if every step passed."""
    with open_log(request, say) as log:
        log.write("\n".join(plan.script(snapshot.shell)).encode(errors="replace") + b"\n")
        failed = next((step for step in plan.steps if not run_step(step, environment, log, say)), None)
    return None if failed is None else failure(failed, request, snapshot)


def open_log(request: Request, say: Callable[[str], None]) -> BinaryIO:
    try:
        request.output.mkdir(parents=True, exist_ok=True)
        log = request.log.open("ab")
    except OSError as error:
        raise UserError(f"Cannot write to {request.output}: {error.strerror}. Choose another --folder.") from None
    say(f"The log is {request.log}")
    return log


def failure(failed: Step, request: Request, snapshot: Snapshot) -> Outcome:
    """With the log's first error, and the known causes in it."""
    matches = (_ERROR_LINE.search(block) for block in read_blocks(request.log, LOG_LIMIT_BYTES))
    first_error = next((f"\nIts first error: {match[0].strip()}" for match in matches if match), "")
    message = f"{failed.title} failed. The log is {request.log}{first_error}"
    return Outcome(False, message, examine_log(request.log, snapshot), log=str(request.log))


def _prove(request: Request, snapshot: Snapshot, say: Callable[[str], None]) -> Outcome:
    wheels = sorted(request.output.glob("*.whl"))
    paths, log = [str(wheel) for wheel in wheels], str(request.log)
    gpus = snapshot.trials.gpus if snapshot.trials else ()
    index = next((index for index, gpu in enumerate(gpus) if gpu.arch in request.archs), None)
    try:
        wheel_check.check_contents(wheels, request.backend)
        error, verdict = None, "It has not been run, since no such card is here. Run the doctor once it is installed."
        if index is not None:
            say(f"Checking it on {gpus[index].name}...")
            error = wheel_check.check_results(wheels, request.backend, f"cuda:{index}")
            verdict = f"Its attention matches the reference (relative error {error:.1e})."
    except wheel_check.BadWheel as fault:
        return Outcome(False, f"Do not install this build: {fault}. The log is {log}", wheels=paths, log=log)
    message = f"Built {', '.join(wheel.name for wheel in wheels)}. {verdict}"
    return Outcome(
        True, message, wheels=paths, error=error, install=_install_commands(request, snapshot, paths), log=log
    )


def _install_commands(request: Request, snapshot: Snapshot, wheels: list[str]) -> list[str]:
    # Without --no-deps, pip could replace torch or Triton.
    commands = [remedies.install(snapshot, "--force-reinstall", "--no-deps", *wheels)]
    switch = "FLASH_ATTENTION_TRITON_AMD_ENABLE"
    if request.backend == TRITON:
        names = [switch] if snapshot.windows else [switch, "AITER_TRITON_ONLY"]
        return commands + [snapshot.shell.set(name, "TRUE" if name == switch else "1") for name in names]
    return commands + ([snapshot.shell.set(switch, None)] if snapshot.environment.get(switch) == "TRUE" else [])
