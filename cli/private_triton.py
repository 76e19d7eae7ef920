"""`attention-pack private-triton`: a Triton that only compiles the bundled kernels, where nothing else sees it."""

from __future__ import annotations

import argparse
import json

from ..system import cards, packages, tritons
from ..system.errors import UserError
from ..system.signals import unwinding_on_signals


def add_arguments(parser: argparse.ArgumentParser) -> None:
    choice = parser.add_mutually_exclusive_group()
    choice.add_argument("--release", metavar="X.Y", help="which Triton (default: the one for your card)")
    choice.add_argument("--remove", action="store_true", help="delete it, and go back to the installed Triton")


@unwinding_on_signals()
def run(args: argparse.Namespace) -> int:
    folder, version = tritons.private_folder(), None
    if args.remove:
        message = f"Removed {folder}. Restart ComfyUI." if tritons.remove_private() else "There is no private Triton."
    else:
        version = tritons.install_private(_release(args.release)).version
        message = f"Triton {version}, in {folder}, now compiles the bundled kernels. Restart ComfyUI."
    print(json.dumps({"triton": version, "folder": str(folder)}) if args.json else message)
    return 0


def _release(text: str | None) -> tuple[int, ...]:
    if text is None:
        return tritons.release_for(cards.radeons_in_use())
    release = packages.release(text.strip())
    if release < packages.OLDEST_TRITON:
        oldest = packages.dotted(packages.OLDEST_TRITON)
        raise UserError(f"--release must be a release of Triton from {oldest} on, not {text!r}.")
    return release
