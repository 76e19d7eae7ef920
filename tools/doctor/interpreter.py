"""Which kind of Python this is, and how packages get into it."""

from __future__ import annotations

import platform
import shutil
import sys
import sysconfig
from dataclasses import dataclass
from pathlib import Path

from ...system import packages, portable


@dataclass(frozen=True)
class Interpreter:
    executable: str
    version: str
    kind: str  # "portable", "Desktop", "venv", "conda" or "system"
    base: str = ""  # the installation, where include and libs belong; a venv only points there
    headers: bool = True
    libs: bool = True  # python3XX.lib, which only Windows links against
    pip: bool = True
    uv: str | None = None
    path_file: str | None = None  # The embedded build's ._pth, which alone decides its sys.path.
    search_path: tuple[str, ...] = ()

    @property
    def start(self) -> tuple[str, ...]:
        # The portable ComfyUI runs with -s, and pip must see the same packages as it does.
        return (self.executable, "-s") if self.kind == "portable" else (self.executable,)

    def install(self, *arguments: str) -> tuple[str, ...]:
        if self.uv and not self.pip:
            return (self.uv, "pip", "install", "--python", self.executable, *arguments)
        return (*self.start, "-m", "pip", "install", *arguments)

    def uninstall(self, *names: str) -> tuple[str, ...]:
        if self.uv and not self.pip:
            return (self.uv, "pip", "uninstall", "--python", self.executable, *names)
        return (*self.start, "-m", "pip", "uninstall", "-y", *names)


def current_interpreter(windows: bool) -> Interpreter:
    executable = Path(sys.executable)
    path_file = next(executable.parent.glob("python*._pth"), None)
    library = f"libs/python{sys.version_info.major}{sys.version_info.minor}*.lib"
    roots = (Path(sys.exec_prefix), Path(sys.base_exec_prefix), executable.parent)  # where triton-windows looks
    return Interpreter(
        executable=str(executable),
        version=platform.python_version(),
        kind="portable" if portable.is_portable() else kind_of(Path(sys.prefix), Path(sys.base_prefix)),
        base=sys.base_prefix,
        headers=Path(sysconfig.get_path("include"), "Python.h").is_file(),
        libs=not windows or any(any(root.glob(library)) for root in roots),
        pip=packages.module_path("pip") is not None,
        uv=shutil.which("uv"),
        path_file=str(path_file) if path_file else None,
        search_path=tuple(sys.path),
    )


def kind_of(prefix: Path, base_prefix: Path) -> str:
    if (prefix / "conda-meta").is_dir():
        return "conda"
    if prefix == base_prefix:
        return "system"
    # The Desktop app keeps its .venv beside the user's custom_nodes, and ComfyUI's own code elsewhere.
    desktop = (prefix.parent / "custom_nodes").is_dir() and not (prefix.parent / "main.py").exists()
    return "Desktop" if prefix.name == ".venv" and desktop else "venv"
