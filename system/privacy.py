"""Hides names and credentials. All text that people may share passes through here, and before any cut.

A cut can leave the end of a name without the start of its path, and then nothing can tell that it is one.
"""

from __future__ import annotations

import re
from typing import Any

from .shell import Shell, current_shell

USER, SECRET = "<user>", "<hidden>"
_SEPARATOR = r"[\\/]+"  # Logs quote paths with doubled backslashes.
_ESCAPED_LETTER = r"\\(?:x[89a-f][\da-f]|u[\da-f]{4}|'(?=\w))"  # as repr, JSON and a narrow console write them
# Anyone's profile, since a log may come from another machine. A name can hold spaces if its end can be seen.
_PROFILE = re.compile(
    rf"""(?ix) ( [\\/] Users [\\/]+ | /(?:home|media)/+ | torchinductor_ )
    (?: (?: [^\\/:*?"<>|\n] | {_ESCAPED_LETTER} ){{1,256}}? (?<![ ,'])
        (?= (?!{_ESCAPED_LETTER}) [\\/"] | '(?!\w) )
      | (?: [^\\/:*?"'<>|\s,] | '(?=\w) | {_ESCAPED_LETTER} )+ )"""
)
_SECRET_NAME = r"(?:token|secret|passw(?:or)?d|(?:api|access|secret|private)[_-]?key)"
# In each, the first group stays.
_CREDENTIALS = (
    re.compile(r"(://)(?:[^\s/:]{1,256}:(?!\d+/)[^\s\"]{0,8192}|[^\s/]{1,8192})(?=@)"),
    re.compile(r"(https?://[^\s?'\"]{1,2048}\?)[^\s'\"]+"),  # Download links carry their keys in the query.
    re.compile(r"(?i)(authorization['\"]?[:=] *['\"]?(?:(?:bearer|basic|token) +)?|\bbearer +)[^\s'\"]+"),
    re.compile(rf"(?i)({_SECRET_NAME}['\"]?(?:: *| *= *)(['\"]))(?:(?!\2).)+"),
    re.compile(rf"(?i)({_SECRET_NAME}(?:: +|=)|--[\w-]{{0,40}}{_SECRET_NAME}(?: +|', '))[^\s'\"]+"),
    re.compile(r"\b(hf_|gh[opsu]_|github_pat_|pypi-|sk-)(?=[a-z_-]*[A-Z\d])[\w-]{30,}"),
)


def shareable(text: str, shell: Shell | None = None) -> str:
    """With the home folder as ~, and no user's name or credential. The user is this process's, or the shell's."""
    shell = shell or current_shell("sh")  # Its kind does not matter here, and finding it takes time on Windows.
    for credential in _CREDENTIALS:
        text = credential.sub(rf"\1{SECRET}", text)
    if len(shell.home) > 3:
        home = _SEPARATOR.join(map(re.escape, re.split(_SEPARATOR, shell.home)))
        text = re.sub(rf"(?i)(?<![\w.-]){home}(?![\w-]|[.']\w| \w+[\\/])", "~", text)
    text = _PROFILE.sub(rf"\1{USER}", text)
    if shell.user:
        # Only as a folder's name: a user called amd or torch must not cost the report its words.
        text = re.sub(rf"(?i)(?<=[\\/]){re.escape(shell.user)}(?![\w-]|\.\w)", USER, text)
    return text


def shareable_data(value: Any, shell: Shell | None = None) -> Any:
    """The same for every string in JSON-like data."""
    if isinstance(value, dict):
        return {shareable_data(key, shell): shareable_data(item, shell) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [shareable_data(item, shell) for item in value]
    return shareable(value, shell) if isinstance(value, str) else value
