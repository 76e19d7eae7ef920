"""Writes commands that a user can paste into their own shell."""

from __future__ import annotations

import getpass
import os
import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import PurePosixPath, PureWindowsPath

SHELLS = ("cmd", "powershell", "sh")
_SHELL_BY_PROCESS = {"cmd.exe": "cmd", "powershell.exe": "powershell", "pwsh.exe": "powershell", "bash.exe": "sh"}
_PLAIN_ON_WINDOWS = re.compile(r"--?[A-Za-z][\w-]*|\w[\w.:/\\+-]*", re.ASCII)
_POWERSHELL_SINGLE_QUOTES = re.compile("['‘’‚‛]")
_POWERSHELL_EXPANDED = re.compile('[`$"“”„]')


@dataclass(frozen=True)
class Shell:
    """With `home` and `user`, commands name those through variables: they still run, and can be posted in public."""

    kind: str
    windows: bool
    home: str = ""
    user: str = ""

    def command(self, *words: str) -> str:
        line = " ".join(map(self.quote, words))
        # PowerShell takes a quoted first word for a string to print.
        return f"& {line}" if self.kind == "powershell" and line[0] in "'\"" else line

    def quote(self, word: str) -> str:
        parts = self._split(word)
        if self.kind == "sh":
            quoted = (f'"{text}"' if variable else shlex.quote(text) for text, variable in parts if text)
            return "".join(quoted) or "''"
        if len(parts) == 1 and _PLAIN_ON_WINDOWS.fullmatch(word):
            return word
        return _quote_for_cmd(parts) if self.kind == "cmd" else _quote_for_powershell(parts)

    def set(self, name: str, value: str | None) -> str:
        """Set a variable for this terminal, or remove it."""
        if self.kind == "sh":
            return f"unset {name}" if value is None else f"export {name}={self.quote(value)}"
        if self.kind == "powershell":
            return f"$env:{name} = {'$null' if value is None else _quote_for_powershell(self._split(value))}"
        parts = self._split(value or "")
        if any("%" in text or '"' in text for text, variable in parts if not variable):
            return f"set {name}=" + "".join(
                text if variable else re.sub(r"(\W)", r"^\1", text) for text, variable in parts
            )
        return f'set "{name}={"".join(text for text, _ in parts)}"'

    def prepend_path(self, folders: Sequence[str]) -> str:
        if self.kind == "sh":
            return f'export PATH={":".join(map(self.quote, folders))}:"$PATH"'
        line = self.set("PATH", ";".join(folders) + ";")
        if self.kind == "powershell":
            return f"{line} + $env:PATH"
        return f'{line[:-1]}%PATH%"' if line.startswith('set "') else f"{line}%PATH%"

    def remove_folder(self, folder: str) -> str:
        verb = {"sh": "rm -rf", "cmd": "rmdir /s /q", "powershell": "Remove-Item -Recurse -Force -LiteralPath"}
        return f"{verb[self.kind]} {self.quote(folder)}"

    def copy(self, source: str, folder: str) -> str:
        verb = {"sh": "cp", "cmd": "copy /y", "powershell": "Copy-Item -LiteralPath"}
        return f"{verb[self.kind]} {self.quote(source)} {self.quote(folder)}"

    def join(self, *parts: str) -> str:
        return str((PureWindowsPath if self.windows else PurePosixPath)(*parts))

    def parent(self, path: str) -> str:
        return str((PureWindowsPath if self.windows else PurePosixPath)(path).parent)

    def _split(self, word: str) -> list[tuple[str, bool]]:
        """Pieces of the word, each marked True if it is a variable to expand."""
        home, user = self._variables()
        private = {}
        if len(self.home) > 3:  # A service's home may be the root folder.
            private[f"(^{re.escape(self.home)})"] = home
        if self.user:
            private[rf"((?<=[/\\]){re.escape(self.user)})"] = user
        if not private:
            return [(word, False)]
        parts, end = [], 0
        for match in re.finditer(rf"(?:{'|'.join(private)})(?=[/\\]|$)", word, re.IGNORECASE if self.windows else 0):
            parts += [(word[end : match.start()], False), (list(private.values())[(match.lastindex or 1) - 1], True)]
            end = match.end()
        return [*parts, (word[end:], False)]

    def _variables(self) -> tuple[str, str]:
        if self.kind == "cmd":
            return "%USERPROFILE%", "%USERNAME%"
        if self.kind == "powershell":
            return "${env:USERPROFILE}" if self.windows else "${env:HOME}", "$([Environment]::UserName)"
        return ("$USERPROFILE", "$USERNAME") if self.windows else ("$HOME", "$(id -un)")


def current_shell(kind: str = "auto") -> Shell:
    windows = os.name == "nt"
    if kind == "auto":
        kind = _windows_shell() if windows else "sh"
    try:
        user = getpass.getuser()
    except (ImportError, KeyError, OSError):  # A container's user may have no name.
        user = ""
    return Shell(kind, windows, os.path.expanduser("~").rstrip("/\\"), user)


def _windows_shell() -> str:
    try:
        import psutil

        names = [parent.name().lower() for parent in psutil.Process().parents()]
    except Exception:  # psutil may be missing, broken or denied access.
        names = []
    fallback = "cmd" if "PROMPT" in os.environ else "powershell"
    return next((_SHELL_BY_PROCESS[name] for name in names if name in _SHELL_BY_PROCESS), fallback)


def _quote_for_cmd(parts: list[tuple[str, bool]]) -> str:
    # cmd expands %NAME% even inside quotes, and honours its escape only outside them.
    inner = "".join(text if variable else text.replace('"', '""').replace("%", '"^%"') for text, variable in parts)
    return '"' + re.sub(r'(\\+)(?="|$)', r"\1\1", inner) + '"'


def _quote_for_powershell(parts: list[tuple[str, bool]]) -> str:
    if len(parts) == 1:
        return "'" + _POWERSHELL_SINGLE_QUOTES.sub(r"\g<0>\g<0>", parts[0][0]) + "'"
    return (
        '"' + "".join(text if variable else _POWERSHELL_EXPANDED.sub(r"`\g<0>", text) for text, variable in parts) + '"'
    )
