"""Installs one package with this Python's own installer."""

from __future__ import annotations

import os
import shutil
import subprocess
import sys
from pathlib import Path

from . import packages, portable


def install(requirement: str, target: Path | None = None, scratch: Path | None = None) -> bool:
    """Without its dependencies, which could replace torch. The installer's words go to stderr."""
    where = ["--target", str(target)] if target else []
    # A pip that is killed leaves its unpacked wheel behind. On Windows, a deeper folder could pass the limit on paths.
    environment = {**os.environ, **({"TMPDIR": str(scratch)} if scratch and os.name == "posix" else {})}
    command = [*_installer(), "--no-deps", *where, requirement]
    return not subprocess.run(command, stdout=2, env=environment, check=False).returncode


def _installer() -> list[str]:
    python = portable.python_command()
    if not packages.module_path("pip"):  # ComfyUI Desktop's environment is made by uv.
        if packages.module_path("uv"):
            return [*python, "-m", "uv", "pip", "install", "--python", sys.executable]
        if uv := shutil.which("uv"):
            return [uv, "pip", "install", "--python", sys.executable]
    return [*python, "-m", "pip", "install"]
