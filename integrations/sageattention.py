"""Offers the pack's kernels under the name `sageattention`, where that package is missing. Needs no torch."""

from __future__ import annotations

import importlib
import json
import os
import sys
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any

from ..attention_backends.notices import log_once

NAME, CORE = "sageattention", "sageattention.core"
VARIABLE, SETTING_ID = "ATTENTION_PACK_SAGE", "AttentionPack.Sage"
_SPELLINGS = {"1": True, "true": True, "on": True, "0": False, "false": False, "off": False}
NOT_OFFERED = (
    "This sageattention is Attention Pack's stand-in, which has the package's public functions but not {name}. "
    "Use a node that calls sageattn, or install the real package."
)


def from_environment() -> bool | None:
    # `set NAME="1"` in a batch file keeps the quotes.
    text = os.environ.get(VARIABLE, "").strip("\"' \t").lower()
    if text and text not in _SPELLINGS:
        log_once(f"{VARIABLE} is {text[:20]!r}, and is ignored. Set it to 1 or 0.")
    return _SPELLINGS.get(text)


def wanted(settings_file: Path | None) -> bool:
    """The variable wins over ComfyUI's comfy.settings.json."""
    if (chosen := from_environment()) is not None or settings_file is None:
        return bool(chosen)
    try:
        return json.loads(settings_file.read_bytes()).get(SETTING_ID) is True
    except (OSError, ValueError, AttributeError):
        return False


def is_installed() -> bool:
    """Whether the real package is, even a broken one."""
    if (loaded := sys.modules.get(NAME)) is not None and not _is_ours(loaded):
        return True
    others = [finder for finder in sys.meta_path if not _is_ours(finder)] or [PathFinder]
    return any(finder.find_spec(NAME, None) for finder in others if hasattr(finder, "find_spec"))


def is_offered() -> bool:
    return any(map(_is_ours, sys.meta_path))


def offer() -> bool:
    """False, and nothing is done, where the real package is installed."""
    if is_installed():
        return False
    if not is_offered():
        sys.meta_path.append(_Importer())  # Last, so that it cannot hide one that is installed later either.
    return True


def withdraw() -> None:
    """Code that has imported the functions keeps them."""
    sys.meta_path[:] = [finder for finder in sys.meta_path if not _is_ours(finder)]
    for name in (NAME, CORE):
        if _is_ours(sys.modules.get(name)):
            del sys.modules[name]


def _is_ours(thing: Any) -> bool:
    return getattr(thing, "is_attention_pack", None) is True


class _Importer:
    is_attention_pack = True

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        is_part = name.startswith(f"{NAME}.") and _is_ours(sys.modules.get(NAME))
        if is_part and name != CORE:
            raise ModuleNotFoundError(NOT_OFFERED.format(name=name), name=name)
        return ModuleSpec(name, self, is_package=not is_part) if is_part or name == NAME else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        def missing(name: str) -> Any:
            raise AttributeError(NOT_OFFERED.format(name=name))

        functions = importlib.import_module(".sage_functions", __package__)
        members = {name: getattr(functions, name) for name in functions.__all__}
        vars(module).update(members, __all__=functions.__all__, __getattr__=missing, is_attention_pack=True)
        module.__file__ = functions.__file__  # `from sageattention import ...` names it when it fails.
        if module.__name__ == NAME:
            importlib.import_module(CORE)
