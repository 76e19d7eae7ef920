"""The doctor's two examinations, for the command and the node."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from ...system.shell import Shell
from . import logs, report
from .diagnosis import diagnose
from .gather import gather, set_by_comfyui
from .trials import Runner, run_trials


def examine_machine(shell: Shell, runner: Runner, pack_version: str, in_comfyui: bool = False) -> dict[str, Any]:
    snapshot = gather(shell)
    snapshot = replace(snapshot, trials=run_trials(snapshot, runner), in_comfyui=in_comfyui)
    snapshot = replace(snapshot, set_by_comfyui=set_by_comfyui() if in_comfyui else ())
    return report.machine_report(snapshot, diagnose(snapshot), pack_version)


def examine_log(shell: Shell, path: str) -> dict[str, Any]:
    snapshot = gather(shell)
    return report.log_report(snapshot, logs.examine_log(path, snapshot), path)
