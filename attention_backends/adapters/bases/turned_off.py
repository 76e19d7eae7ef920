"""The packages that the user has turned off with a flag of ComfyUI's. Needs no torch."""

from __future__ import annotations

import sys
from collections.abc import Iterable

_inherited: set[str] = set()


def packages() -> set[str]:
    arguments = getattr(sys.modules.get("comfy.cli_args"), "args", None)
    return _inherited | ({"xformers"} if getattr(arguments, "disable_xformers", False) else set())


def inherit(names: Iterable[str]) -> None:
    """For a child process, which has no ComfyUI to ask."""
    _inherited.update(names)
