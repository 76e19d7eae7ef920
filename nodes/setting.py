"""The always-on setting: where it is read, when it takes effect, and what ran under it.

ComfyUI's own settings file is its only store. It is read when a workflow starts, and holds until that ends.
"""

from __future__ import annotations

import contextlib
import functools
import json
import os
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import folder_paths
from comfy.cli_args import args

from ..attention_backends.names import BACKEND_NAMES, check_name
from ..attention_backends.notices import log_once
from ..system.errors import UserError
from . import events
from .patching import always_on
from .patching.swaps import swapped

VARIABLE = "ATTENTION_PACK_DEFAULT"
SETTING_ID = "AttentionPack.AlwaysOn"
OFF = "off"


class Setting(NamedTuple):
    backend: str | None = None
    locked: str | None = None  # why the browser cannot change it
    problem: str | None = None


_hooks = contextlib.ExitStack()
_following = False
_last_run: dict[str, Any] | None = None


def read() -> Setting:
    # `set NAME="value"` in a batch file keeps the quotes.
    if name := os.environ.get(VARIABLE, "").strip().strip("\"'").strip().lower():
        return _checked(name, VARIABLE, f"{VARIABLE} sets it on this server. Unset that to choose here.")
    if args.multi_user:
        return Setting(locked=f"This server has several users, so only {VARIABLE} can set it.")
    try:
        stored = json.loads(Path(folder_paths.get_user_directory(), "default", "comfy.settings.json").read_bytes())
    except FileNotFoundError:
        return Setting()
    except (OSError, ValueError) as error:
        return Setting(problem=f"Always on is off, since comfy.settings.json cannot be read: {error}")
    return _checked(stored.get(SETTING_ID) or OFF, "the setting") if isinstance(stored, dict) else Setting()


def _checked(name: Any, source: str, locked: str | None = None) -> Setting:
    if name == OFF:
        return Setting(None, locked)
    try:
        check_name(name)
    except UserError as error:
        return Setting(None, locked, f"Always on is off, since {source} names no backend. {error}")
    return Setting(name, locked)


def describe() -> dict[str, Any]:
    return {**read()._asdict(), "choices": list(BACKEND_NAMES), "last_run": _last_run}


def follow() -> None:
    """Hook the start of workflows while the setting is on, and leave ComfyUI alone while it is off."""
    global _following
    import execution  # Only a server has it loaded.

    wanted = _backend() is not None
    if wanted and not _following:
        executor = execution.PromptExecutor
        _hooks.enter_context(swapped([(executor, "execute", _under_setting(executor.execute))]))
    elif not wanted:
        _hooks.close()
    _following = wanted


def apply_for_good() -> None:
    """Where ComfyUI is used as a library, and has no workflows to start."""
    if backend := _backend():
        _hooks.enter_context(always_on.applied(backend))


def _backend() -> str | None:
    setting = read()
    if setting.problem:
        log_once(setting.problem)
    return setting.backend


def _under_setting(execute: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(execute)
    def under_setting(*args: Any, **kwargs: Any) -> Any:
        backend = _backend()
        with always_on.applied(backend, functools.partial(_record, backend)) if backend else contextlib.nullcontext():
            return execute(*args, **kwargs)

    return under_setting


def _record(backend: str, report: dict[str, Any]) -> None:
    """Add one sampler's, VAE's or text encoder's report to those of its workflow."""
    global _last_run
    if not report["calls"] and not report["notes"]:
        return
    parts = dict(_last_run["parts"]) if _last_run and _last_run["prompt_id"] == report["prompt_id"] else {}
    earlier = parts.get(report["part"], {"calls": {}, "notes": []})
    parts[report["part"]] = {
        "calls": dict(Counter(earlier["calls"]) + Counter(report["calls"])),
        "notes": list(dict.fromkeys([*earlier["notes"], *report["notes"]])),
        "finished": report["finished"],
    }
    _last_run = {"prompt_id": report["prompt_id"], "backend": backend, "parts": parts}
    events.send(events.ALWAYS_ON_RAN, _last_run)
