"""The doctor's report, as data and as text to paste."""

from __future__ import annotations

import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any

from ...system.privacy import shareable_data
from ...system.rocm_sdks import RocmSdk
from .findings import NOTE, Finding
from .snapshot import Snapshot

REPORT_VERSION = 1
WIDTH = 110


def machine_report(snapshot: Snapshot, findings: Sequence[Finding], pack_version: str) -> dict[str, Any]:
    proofs = snapshot.trials.proofs if snapshot.trials else ()
    backends = [{"name": proof.name, "status": proof.status, "detail": proof.detail} for proof in proofs]
    return _report(
        snapshot, {"Attention Pack": pack_version, **_facts(snapshot)}, backends, findings, "No faults found."
    )


def log_report(snapshot: Snapshot, findings: Sequence[Finding], path: str) -> dict[str, Any]:
    facts = {"Log": path}
    if findings:
        facts["Commands for"] = f"{snapshot.python.executable}, in {snapshot.shell.kind}"
    return _report(snapshot, facts, [], findings, "No known failure in this log.")


def describe(finding: Mapping[str, Any]) -> str:
    lines = [f"{finding['severity'].upper()}: {finding['title']} [{finding['id']}]"]
    if finding["evidence"]:
        lines.append("  Seen:  " + finding["evidence"].replace("\n", "\n         "))
    for label, text in (("Cause:", finding["cause"]), ("Fix:", finding["fix"])):
        lines += textwrap.wrap(
            text, WIDTH, initial_indent=f"  {label:7}", subsequent_indent=" " * 9, break_on_hyphens=False
        )
    return "\n".join(lines + [f"    {command}" for command in finding["commands"]])


def _report(
    snapshot: Snapshot, facts: dict[str, str], backends: list[dict[str, str]], findings: Sequence[Finding], healthy: str
) -> dict[str, Any]:
    faults = sum(finding.severity != NOTE for finding in findings)
    report = {"version": REPORT_VERSION, "faults": faults, "facts": facts, "backends": backends}
    report = shareable_data({**report, "findings": [asdict(finding) for finding in findings]}, snapshot.shell)
    sections = [
        _table([(f"{label}:", value) for label, value in report["facts"].items()]),
        _table([(backend["name"], f"{backend['status']:11}  {backend['detail']}") for backend in report["backends"]]),
        *map(describe, report["findings"]),
        f"{faults} {'fault' if faults == 1 else 'faults'} found." if faults else healthy,
    ]
    return {**report, "text": "\n\n".join(filter(None, sections))}


def _table(rows: Sequence[tuple[str, str]]) -> str:
    width = max((len(label) for label, _ in rows), default=0) + 2
    return "\n".join((label.ljust(width) + value.replace("\n", "\n" + " " * width)).rstrip() for label, value in rows)


def _facts(snapshot: Snapshot) -> dict[str, str]:
    python, torch, tools = snapshot.python, snapshot.torch, snapshot.windows_tools
    drivers = dict.fromkeys(
        f"{adapter.vendor.upper()} {adapter.driver or 'not loaded'}" for adapter in snapshot.adapters
    )
    facts = {
        "System": snapshot.system,
        "Python": f"{python.version}, {python.kind}, {python.executable}",
        "Shell": snapshot.shell.kind,
        "GPU": "\n".join(_gpus(snapshot)) or "none",
        "Driver": ", ".join(drivers) or "none",
        "torch": "not installed",
        "Triton": ", ".join(map(" ".join, snapshot.tritons.items()))
        or ("of unknown origin" if snapshot.triton else "not installed"),
        "Triton cache": snapshot.cache.path,
        "ROCm SDK": "\n".join(map(_sdk, snapshot.sdks)) or "none",
        "Compiler": snapshot.compiler or "none",
    }
    if torch:
        build = f"ROCm (HIP {torch.hip})" if torch.hip else f"CUDA {torch.cuda}" if torch.cuda else "no GPU support"
        facts["torch"] = f"{torch.version}, {build}"
    if snapshot.private_triton:
        facts["Private Triton"] = snapshot.private_triton
    if tools:
        facts["MSVC"] = f"{tools.msvc.version if tools.msvc else 'none'}, Windows SDK {tools.windows_sdk or 'none'}"
    if snapshot.flash:
        facts["flash_attn"] = (
            f"{snapshot.packages.get('flash-attn', 'unknown version')}, {_flash_build(snapshot)} build"
        )
    facts |= {name: snapshot.packages[name] for name in ("sageattention", "comfy-kitchen") if name in snapshot.packages}
    yours = {name: value for name, value in snapshot.environment.items() if name not in snapshot.set_by_comfyui}
    comfyuis = {name: value for name, value in snapshot.environment.items() if name not in yours}
    for who, variables in (("you", yours), ("ComfyUI", comfyuis), ("the pack", snapshot.supplied)):
        if variables:
            facts[f"Set by {who}"] = "\n".join(f"{name}={value}" for name, value in sorted(variables.items()))
    return facts


def _gpus(snapshot: Snapshot) -> list[str]:
    gpus = snapshot.trials.gpus if snapshot.trials else ()
    seen = [f"{gpu.name}, {gpu.arch}" + (f" (really {gpu.real_arch})" if gpu.real_arch else "") for gpu in gpus]
    unseen = "" if snapshot.trials and snapshot.trials.unanswered else ", which torch does not see"
    return seen or [adapter.name + unseen for adapter in snapshot.adapters]


def _sdk(sdk: RocmSdk) -> str:
    return f"{sdk.version or 'unknown version'}, {sdk.source}, {sdk.root}"


def _flash_build(snapshot: Snapshot) -> str:
    if not snapshot.rocm:
        return "CUDA"
    return "Composable Kernel" if snapshot.flash and snapshot.flash.extension else "AMD Triton"
