"""The always-on setting: where it is read, and when it takes effect.

ComfyUI's own settings file is its only store. It is read when a workflow starts, and holds until that ends.
"""

from __future__ import annotations

import contextlib
import json
import os
from pathlib import Path
from typing import Any, NamedTuple

import comfy.ldm.modules.attention as comfy_attention
import folder_paths
from comfy.cli_args import args

from ...attention_backends.backend import FULL
from ...attention_backends.names import AUTO, BACKEND_NAMES, check_name
from ...attention_backends.notices import log_once
from ...system.errors import UserError
from ..patching.forward_pass.calls import host_for
from ..patching.models import always_on

VARIABLE = "ATTENTION_PACK_DEFAULT"
SETTING_ID = "AttentionPack.AlwaysOn"
OFF = "off"


class Setting(NamedTuple):
    backend: str | None = None
    locked: str | None = None  # why the browser cannot change it
    problem: str | None = None


_hooks = contextlib.ExitStack()


def read() -> Setting:
    # `set NAME="value"` in a batch file keeps the quotes.
    if name := os.environ.get(VARIABLE, "").strip().strip("\"'").strip().lower():
        return _checked(name, VARIABLE, only_by_variable(VARIABLE, is_set=True))
    if locked := only_by_variable(VARIABLE, is_set=False):
        return Setting(locked=locked)
    try:
        stored = json.loads(settings_file().read_bytes())
    except FileNotFoundError:
        return Setting()
    except (OSError, ValueError) as error:
        return Setting(problem=f"Always on is off, since comfy.settings.json cannot be read: {error}")
    return _checked(stored.get(SETTING_ID) or OFF, "the setting") if isinstance(stored, dict) else Setting()


def settings_file() -> Path:
    return Path(folder_paths.get_user_directory(), "default", "comfy.settings.json")


def only_by_variable(variable: str, is_set: bool) -> str | None:
    """Why the browser cannot change the setting that `variable` overrules."""
    if is_set:
        return f"{variable} sets it on this server. Unset that to choose here."
    return f"This server has several users, so only {variable} can set it." if args.multi_user else None


def _checked(name: Any, source: str, locked: str | None = None) -> Setting:
    if name == OFF:
        return Setting(None, locked)
    try:
        check_name(name)
    except UserError as error:
        return Setting(None, locked, f"Always on is off, since {source} names no backend. {error}")
    return Setting(name, locked)


def describe() -> dict[str, Any]:
    """`quantized_by` names ComfyUI's attention where a launch flag has made it INT8, which `auto` would replace."""
    own = host_for(comfy_attention.optimized_attention)
    quantized_by = None if own.precision == FULL else own.function_name
    return {**read()._asdict(), "choices": list(BACKEND_NAMES), "quantized_by": quantized_by}


def begin_workflow() -> str | None:
    """The backend that holds for it."""
    setting = read()
    if setting.problem:
        log_once(setting.problem)
    if setting.backend == AUTO and (function := describe()["quantized_by"]):
        log_once(f"Always on with auto replaces ComfyUI's INT8 ({function}), and may be slower. Choose auto_quantized.")
    return setting.backend


def apply_for_good() -> None:
    """Where ComfyUI is used as a library, and has no workflows to start."""
    if backend := begin_workflow():
        _hooks.enter_context(always_on.applied(backend))
