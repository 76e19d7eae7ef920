"""ComfyUI Manager's install step: on Windows with no Triton, it brings the triton-windows that matches torch.

It never fails the install, since the pack runs on SDPA without Triton.
"""

from __future__ import annotations

import importlib
import runpy
import shutil
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

WITHOUT_TRITON = "The pack works without Triton, on PyTorch's attention."


def install_triton(platform: str = sys.platform) -> str:
    """Returns what happened, for the user."""
    runpy.run_path(str(Path(__file__).with_name("__main__.py")))["load_package"]()
    packages = importlib.import_module("attention_pack.system.packages")

    if packages.installed_tritons() or packages.module_path("triton"):
        return "Triton is installed, and stays as it is."
    if platform != "win32":
        return f"Triton is missing; here it comes with a GPU build of torch. {WITHOUT_TRITON}"
    torch = packages.torch_build()
    if torch is None:
        return f"{sys.executable} has no torch. Run install.py with ComfyUI's own Python."
    matching = packages.triton_for_torch(torch.version)
    if matching is None:
        return f"The Triton for torch {torch.version} is unknown: see triton-windows' README. {WITHOUT_TRITON}"
    if matching < packages.OLDEST_TRITON:
        return (
            f"The Triton for torch {torch.version} is too old for the bundled kernels. Update torch. {WITHOUT_TRITON}"
        )

    requirement = packages.triton_requirement(torch.version)
    command = [*_installer(has_module=packages.module_path), "--no-deps", requirement]
    if subprocess.run(command, check=False).returncode:
        return f'Installing "{requirement}" failed; run install.py again later. {WITHOUT_TRITON}'
    return f'Installed "{requirement}" for torch {torch.version}.'


def _installer(has_module: Callable[[str], object]) -> list[str]:
    # The portable build ignores the user's own site-packages, so nothing may land there.
    python = [sys.executable, "-s"] if "python_embeded" in sys.executable else [sys.executable]
    if not has_module("pip"):  # ComfyUI Desktop's environment is made by uv.
        if has_module("uv"):
            return [*python, "-m", "uv", "pip", "install", "--python", sys.executable]
        if uv := shutil.which("uv"):
            return [uv, "pip", "install", "--python", sys.executable]
    return [*python, "-m", "pip", "install"]


if __name__ == "__main__":
    print(f"Attention Pack: {install_triton()}")
