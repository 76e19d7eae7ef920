"""From a snapshot to its findings."""

from __future__ import annotations

from collections.abc import Iterator

from ...system.privacy import shareable
from .faults import TOPICS, backends, crashes, pytorch, radeon, toolchain, triton, unexplained
from .findings import Finding, worst_first
from .logs import QUOTE_LENGTH, sightings
from .snapshot import FAILED, UNAVAILABLE, Snapshot, Trials

# In a log these send the reader to the doctor. Here torch, and each backend, have been tried alone.
_SETTLED_BY_TRIALS = (
    pytorch.BROKEN,
    pytorch.NO_KERNELS,
    radeon.INVALID_VALUE,
    toolchain.HELPER,
    crashes.PROCESS,
    crashes.GPU_ERROR,
    unexplained.ERROR_IN_ATTENTION,
    unexplained.WARNING_IN_ATTENTION,
)


def diagnose(snapshot: Snapshot) -> list[Finding]:
    findings = [finding for topic in TOPICS for finding in topic.check(snapshot)]
    if snapshot.trials:
        findings += _explain_errors(snapshot, snapshot.trials, {finding.id for finding in findings})
    return worst_first(findings)


def _explain_errors(snapshot: Snapshot, trials: Trials, found: set[str]) -> Iterator[Finding]:
    """A child's error is read like a log."""
    errors = {"torch": trials.torch_error, "Triton": trials.triton_error, "Triton's launcher": trials.helper_error}
    failed = [proof for proof in trials.proofs if proof.status == FAILED and not proof.timed_out]
    if found & {radeon.AOTRITON_OFF.id, radeon.AOTRITON_MISSING.id, radeon.SDPA_KERNELS.id}:
        explained = {"sdpa_flash", "sdpa_efficient", *(["sdpa"] if radeon.SDPA_KERNELS.id in found else [])}
        failed = [proof for proof in failed if proof.name not in explained]
    errors |= {proof.name: f"{proof.output}\n{proof.detail}" for proof in failed}
    if snapshot.gpu:  # A package that is installed and does not import only makes its backend unavailable.
        installed = {"flash_attn": snapshot.flash, "sageattention": "sageattention" in snapshot.packages}
        errors |= {p.name: p.detail for p in trials.proofs if p.status == UNAVAILABLE and installed.get(p.name)}
    for source, error in errors.items():
        for sighting in sightings([error]):
            if all(sighting.fault.id != settled.id for settled in _SETTLED_BY_TRIALS):
                yield sighting.fault.found(snapshot, f"{source}: {sighting.line}")
    if trials.triton_error and not snapshot.zluda:
        yield triton.BROKEN.found(snapshot, _last_line(trials.triton_error))
    if trials.helper_error:
        helper = toolchain.HELPER.found(snapshot, _last_line(trials.helper_error), commands=())
        yield from toolchain.for_compiler_users(snapshot, [helper])
    if failed:
        yield backends.FAILS.found(snapshot, ", ".join(proof.name for proof in failed))


def _last_line(error: str) -> str:
    return shareable(error).strip().splitlines()[-1][:QUOTE_LENGTH]
