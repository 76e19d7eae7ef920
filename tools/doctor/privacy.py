"""Hides user names in text that people paste in public."""

from __future__ import annotations

import re
from typing import Any

from ...system.shell import Shell

HIDDEN = "<user>"
_SEPARATOR = r"[\\/]+"  # Logs quote paths with doubled backslashes.
# Anyone's profile, since a log may come from another machine. A Windows name can hold spaces if the path goes on.
_PROFILE = re.compile(
    r"""(?ix) ( [\\/] Users [\\/]+ ) (?: [^\\/:*?"<>|\n]+ (?=[\\/]) | [^\\/:*?"'<>|\s,]+ )
    | ( / (?:home|media) /+ | torchinductor_ ) [^\\/\s'":,<]+"""
)


def hide_users(text: str, shell: Shell) -> str:
    if len(shell.home) > 3:
        home = _SEPARATOR.join(map(re.escape, re.split(_SEPARATOR, shell.home)))
        text = re.sub(rf"(?i)(?<![\w.-]){home}(?![\w-]|\.\w)", "~", text)
    text = _PROFILE.sub(lambda match: (match[1] or match[2]) + HIDDEN, text)
    if shell.user:
        # Only as a folder's name: a user called amd or torch must not cost the report its words.
        text = re.sub(rf"(?i)(?<=[\\/]){re.escape(shell.user)}(?![\w-]|\.\w)", HIDDEN, text)
    return text


def hide_users_in(value: Any, shell: Shell) -> Any:
    """In every string of JSON-like data."""
    if isinstance(value, dict):
        return {key: hide_users_in(item, shell) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [hide_users_in(item, shell) for item in value]
    return hide_users(value, shell) if isinstance(value, str) else value
