"""The pack's own command, as messages give it."""

from __future__ import annotations

import functools

from .child import PACKAGE_ROOT
from .portable import python_command
from .shell import current_shell


@functools.lru_cache(maxsize=64)
def pack_command(*words: str) -> str:
    """A command that works as it stands. In a clone there is no `attention-pack`, but the folder always runs."""
    return current_shell().command(*python_command(), str(PACKAGE_ROOT), *words)
