"""Which Triton compiles the bundled kernels: the pack's private one if it was set up, else the installed one."""

from __future__ import annotations

import os
import re
import shutil
import sys
import sysconfig
import tempfile
from dataclasses import dataclass
from pathlib import Path

from . import packages, pip, state
from .errors import UserError
from .gpu import Gpu, card_refusal, private_triton_advice, triton_refusal

PRIVATE_RELEASE = (3, 8)  # the last that compiles for RDNA2
# A process that compiles for a named target must do without these variables.
COMPILING_ENVIRONMENT = {
    "TRITON_INTERPRET": None,
    "TRITON_OVERRIDE_ARCH": None,
    "TRITON_DEBUG": None,  # ComfyUI-Zluda sets it, and it would put an overflow check on every integer operation.
    "TRITON_STORE_BINARY_ONLY": None,  # The parameters are read from the listing.
}


@dataclass(frozen=True)
class Triton:
    version: str
    folder: Path  # of the package
    private: bool = False


def installed() -> Triton | None:
    """What `import triton` gives or would give."""
    folder = packages.module_path("triton")
    version = getattr(sys.modules.get("triton"), "__version__", None) or (folder and _version_in(folder))
    return Triton(str(version), folder) if folder and version else None


def private() -> Triton | None:
    folder = private_folder() / "triton"
    version = _version_in(folder)
    return Triton(version, folder, private=True) if version else None


def present() -> list[Triton]:
    """In order of preference."""
    return [triton for triton in (private(), installed()) if triton]


def serving(gpu: Gpu) -> Triton | None:
    return next((triton for triton in present() if not triton_refusal(gpu, triton.version)), None)


def refusal(gpu: Gpu) -> str | None:
    """Why nothing here compiles for this GPU, and what to do; None if something does."""
    if reason := card_refusal(gpu):
        return reason
    reasons = [triton_refusal(gpu, triton.version) for triton in present()]
    if not reasons:
        return f"Triton is not installed. {private_triton_advice()}"
    return reasons[-1] if all(reasons) else None


def private_folder() -> Path:
    # Triton is compiled for one version of Python, and several ComfyUIs share the state folder.
    return state.home() / f"triton-{sys.implementation.cache_tag}-{sysconfig.get_platform()}"


def install_private(platform: str = sys.platform, release: tuple[int, ...] = PRIVATE_RELEASE) -> Triton:
    """Download it, unless it is there. A failure leaves all as it was."""
    if (found := private()) and packages.release(found.version) == release:
        return found
    folder = private_folder()
    requirement = packages.requirement("triton-windows" if platform == "win32" else "triton", release)
    # Not a TemporaryDirectory: on Windows, what is moved out of one stays closed to the user's other accounts.
    download = folder.with_name(f"{folder.name}.download-{os.getpid()}")
    try:
        download.mkdir(parents=True, exist_ok=True)
        if not pip.install(requirement, target=download) or not _version_in(download / "triton"):
            raise UserError(f'Downloading "{requirement}" failed, as pip says above. Mend that, and try again.')
        remove_private()
        download.rename(folder)
    except OSError as error:
        raise UserError(f"Cannot write {folder} ({error}). Set {state.HOME_VARIABLE} to a folder with room.") from None
    finally:
        shutil.rmtree(download, ignore_errors=True)
    found = private()
    assert found is not None
    return found


def remove_private() -> bool:
    """False if there was none."""
    folder = private_folder()
    if not folder.exists():
        return False
    try:
        # Windows refuses to rename a folder that is in use, so this fails before anything is gone.
        with tempfile.TemporaryDirectory(dir=folder.parent, prefix="removed-") as trash:
            folder.rename(Path(trash, "old"))
    except OSError as error:
        raise UserError(f"Cannot remove {folder} ({error}). Close ComfyUI, and try again.") from None
    return True


def _version_in(folder: Path) -> str | None:
    try:
        source = (folder / "__init__.py").read_text(encoding="utf-8", errors="replace")
    except OSError:
        return None
    match = re.search(r"""^__version__ *= *['"]([^'"\n]+)""", source, re.MULTILINE)
    return match[1] if match else None
