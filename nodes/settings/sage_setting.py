"""The setting that offers the pack's kernels under the name `sageattention`."""

from __future__ import annotations

from typing import Any

from comfy.cli_args import args

from ...integrations import sageattention as stand_in
from .always_on_setting import only_by_variable, settings_file

_offered_at_start = stand_in.is_offered()  # Many packs look for the package only then.


def is_wanted() -> bool:
    return stand_in.wanted(None if args.multi_user else settings_file())


def describe() -> dict[str, Any]:
    on, installed = is_wanted(), stand_in.is_installed()
    return {
        "on": on,
        "installed": installed,
        "locked": only_by_variable(stand_in.VARIABLE, stand_in.from_environment() is not None),
        "awaits_restart": on and not installed and not _offered_at_start,
    }


def begin_workflow() -> None:
    if is_wanted():
        stand_in.offer()
    else:
        stand_in.withdraw()
