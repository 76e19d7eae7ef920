"""The pack's own command, as messages give it."""

from __future__ import annotations

import functools
import sys

from .child import PACKAGE_ROOT
from .shell import current_shell


@functools.lru_cache(maxsize=64)
def pack_command(*words: str) -> str:
    """A command that works as it stands. In a clone there is no `attention-pack`, but the folder always runs."""
    # The portable ComfyUI runs with -s, and the command must see the same packages.
    python = [sys.executable, *["-s"] * sys.flags.no_user_site]
    return current_shell().command(*python, str(PACKAGE_ROOT), *words)
