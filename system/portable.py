"""The portable ComfyUI starts its Python with -s, and so never sees the packages in the user's own profile."""

from __future__ import annotations

import site
import sys
from pathlib import Path


def is_portable() -> bool:
    folder = Path(sys.executable).parent
    return "python_embeded" in folder.parts or any(folder.glob("python*._pth"))


def python_command() -> list[str]:
    """Starts a Python that sees the packages that ComfyUI does."""
    return [sys.executable, "-s"] if sys.flags.no_user_site or is_portable() else [sys.executable]


def hide_user_packages() -> None:
    """For a process that was started without -s, as ComfyUI Manager starts install.py."""
    if is_portable():
        theirs = Path(site.getusersitepackages())
        sys.path[:] = [entry for entry in sys.path if not Path(entry).is_relative_to(theirs)]
