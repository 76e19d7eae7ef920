"""Decides which Triton an install of the pack brings."""

from __future__ import annotations

import sys

from . import cards, packages, pip, portable, tritons
from .errors import UserError
from .signals import unwinding_on_signals

WITHOUT_TRITON = "The pack works without Triton, on PyTorch's attention."


@unwinding_on_signals()
def provide_triton(platform: str) -> str:
    """Returns what happened, for the user."""
    portable.hide_user_packages()
    chosen = tritons.release_for(cards.radeons_in_use())
    only_chosen = chosen == tritons.STABLE_ON_GFX10
    releases = [packages.release(triton.version) for triton in tritons.present()]
    if any(release == chosen if only_chosen else release >= packages.OLDEST_TRITON for release in releases):
        return "Triton is installed, and stays as it is."
    torch = packages.torch_build()
    if torch is None:
        return f"{sys.executable} has no torch. Run install.py with ComfyUI's own Python."
    has_one = bool(packages.installed_tritons() or packages.module_path("triton"))
    if platform != "win32" and not has_one:
        return f"Triton is missing; here it comes with a GPU build of torch. {WITHOUT_TRITON}"
    if not (torch.cuda or torch.hip) and has_one:
        return f"The installed Triton is too old, and torch {torch.version} uses no GPU. {WITHOUT_TRITON}"

    requirement = packages.triton_requirement(torch.version)
    if only_chosen:
        fits_torch = requirement == packages.requirement("triton-windows", chosen)
        requirement = tritons.STABLE_WINDOWS_BUILD if fits_torch else None
    if requirement and not has_one and packages.release(torch.version) >= packages.TORCH_ONE_BEHIND:
        if not pip.install(requirement):
            return f'Installing "{requirement}" failed; run install.py again later. {WITHOUT_TRITON}'
        return f'Installed "{requirement}" for torch {torch.version}.'
    # torch imports whatever Triton it finds, and a stranger to it can break that. So it is put out of torch's sight.
    try:
        private = tritons.install_private(chosen, platform)
    except UserError as error:
        return f"{error} {WITHOUT_TRITON}"
    return f"Installed Triton {private.version} for the bundled kernels alone, in {private.folder.parent}."
