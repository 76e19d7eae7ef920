"""Which Triton compiles the bundled kernels: the pack's private one if it was set up, else the installed one."""

from __future__ import annotations

import contextlib
import re
import shutil
import sys
import sysconfig
import uuid
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from . import packages, pip, state
from .command import pack_command
from .errors import UserError
from .gpu import FIRST_TRITON_WITH_GFX117, Gpu, card_refusal, named, private_triton_advice, triton_refusal

PRIVATE_RELEASE = (3, 8)
# With later ones, INT8 kernels are reported to freeze an RX 6800 until the PC is reset (triton-windows, issue 41).
STABLE_ON_GFX10 = (3, 6)
STABLE_WINDOWS_BUILD = "triton-windows==3.6.0.post25"  # the very one of that report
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
    able = [triton for triton in present() if not triton_refusal(gpu, triton.version)]
    return min(able, key=lambda triton: not is_stable(gpu, triton.version), default=None)


def at_risk_from_int8(gpu: Gpu) -> bool:
    """Whether this is a card on which INT8 kernels have frozen the whole machine."""
    return any(arch.startswith("gfx10") for arch in (gpu.arch, gpu.real_arch))


def is_stable(gpu: Gpu, version: str) -> bool:
    return not at_risk_from_int8(gpu) or packages.release(version) == STABLE_ON_GFX10


def int8_hazard(gpu: Gpu, bundled: bool = True) -> str | None:
    """Why INT8 kernels may run on this GPU only when the user names them, and what to do; None if they always may.

    The kernels of other packages are not `bundled`: the installed Triton compiles them, and never the private one.
    """
    if not at_risk_from_int8(gpu):
        return None
    triton = serving(gpu) if bundled else installed()
    if triton and is_stable(gpu, triton.version):
        return None
    stable = packages.dotted(STABLE_ON_GFX10)
    reason = f"with any Triton but {stable}, INT8 kernels are reported to freeze cards like this one"
    return f"{reason}. `{pack_command('private-triton', '--release', stable)}` brings it" if bundled else reason


def release_for(targets: Iterable[str]) -> tuple[int, ...]:
    """The release that the pack chooses for a machine with these cards."""
    cards = [card for card in map(named, targets) if not card_refusal(card)]
    if any(map(at_risk_from_int8, cards)):
        return STABLE_ON_GFX10
    return FIRST_TRITON_WITH_GFX117 if any(card.arch.startswith("gfx117") for card in cards) else PRIVATE_RELEASE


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


def install_private(release: tuple[int, ...], platform: str = sys.platform) -> Triton:
    """Download it, unless it is there. A failure leaves all as it was."""
    folder = private_folder()
    requirement = packages.requirement("triton-windows" if platform == "win32" else "triton", release)
    if (platform, release) == ("win32", STABLE_ON_GFX10):
        requirement = STABLE_WINDOWS_BUILD
    with _changing(folder):
        if (found := private()) and packages.release(found.version) == release:
            return found
        download, scratch = _beside(folder, "download"), _beside(folder, "scratch")
        download.mkdir()
        scratch.mkdir()
        if not pip.install(requirement, download, scratch) or not _version_in(download / "triton"):
            raise UserError(f'Downloading "{requirement}" failed, as pip says above. Mend that, and try again.')
        _put_aside(folder)
        download.rename(folder)
    found = private()
    assert found is not None
    return found


def remove_private() -> bool:
    """False if there was none."""
    folder = private_folder()
    with _changing(folder):
        return _put_aside(folder)


@contextlib.contextmanager
def _changing(folder: Path) -> Iterator[None]:
    """One process at a time. So whatever lies beside the folder is a leftover, also of a run that was killed."""
    try:
        with state.locked(folder.with_name(f"{folder.name}.lock"), timeout=0):
            try:
                _sweep(folder)
                yield
            finally:
                _sweep(folder)
    except TimeoutError:
        raise UserError(f"Another process is changing {folder}. Wait for it to end, and try again.") from None
    except OSError as error:
        raise UserError(f"Cannot write {folder} ({error}). Set {state.HOME_VARIABLE} to a folder with room.") from None


def _beside(folder: Path, purpose: str) -> Path:
    # Not a TemporaryDirectory: on Windows, what is moved out of one stays closed to the user's other accounts.
    return folder.with_name(f"{folder.name}.{purpose}-{uuid.uuid4().hex[:8]}")


def _sweep(folder: Path) -> None:
    for leftover in folder.parent.glob(f"{folder.name}.*-*"):
        shutil.rmtree(leftover, ignore_errors=True)


def _put_aside(folder: Path) -> bool:
    if not folder.exists():
        return False
    try:
        # Windows refuses to rename a folder that is in use, so this fails before anything is gone.
        folder.rename(_beside(folder, "removed"))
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
