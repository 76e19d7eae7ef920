"""From a snapshot to its findings."""

from __future__ import annotations

from collections.abc import Iterator

from .faults import TOPICS, backends, pytorch, radeon, triton
from .findings import Finding, worst_first
from .logs import QUOTE_LENGTH, sightings
from .snapshot import FAILED, UNAVAILABLE, Snapshot, Trials


def diagnose(snapshot: Snapshot) -> list[Finding]:
    findings = [finding for topic in TOPICS for finding in topic.check(snapshot)]
    if snapshot.trials:
        findings += _explain_errors(snapshot, snapshot.trials, {finding.id for finding in findings})
    return worst_first(findings)


def _explain_errors(snapshot: Snapshot, trials: Trials, found: set[str]) -> Iterator[Finding]:
    """A child's error is read like a log."""
    errors = {"torch": trials.torch_error, "Triton": trials.triton_error}
    errors |= {proof.name: f"{proof.detail}\n{proof.output}" for proof in trials.proofs if proof.status == FAILED}
    if snapshot.gpu:  # A package that is installed and does not import only makes its backend unavailable.
        installed = {"flash_attn": snapshot.flash, "sageattention": "sageattention" in snapshot.packages}
        errors |= {p.name: p.detail for p in trials.proofs if p.status == UNAVAILABLE and installed.get(p.name)}
    for source, error in errors.items():
        for sighting in sightings([error]):
            # torch's own kernel has been tried, so missing code is the backend's and no reason to replace torch.
            if sighting.fault is not pytorch.NO_KERNELS:
                yield sighting.fault.found(snapshot, f"{source}: {sighting.line}")
    if trials.triton_error:
        yield triton.BROKEN.found(snapshot, trials.triton_error.strip().splitlines()[-1][:QUOTE_LENGTH])
    explained = (
        {"sdpa_flash", "sdpa_efficient"} if found & {radeon.AOTRITON_OFF.id, radeon.AOTRITON_MISSING.id} else set()
    )
    if failed := [proof for proof in trials.proofs if proof.status == FAILED and proof.name not in explained]:
        yield backends.FAILS.found(snapshot, ", ".join(proof.name for proof in failed))
