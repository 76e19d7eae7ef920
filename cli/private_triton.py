"""`attention-pack private-triton`: a Triton that only compiles the bundled kernels, where nothing else sees it."""

from __future__ import annotations

import argparse
import json

from ..system import tritons


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--remove", action="store_true", help="delete it, and go back to the installed Triton")


def run(args: argparse.Namespace) -> int:
    folder, version = tritons.private_folder(), None
    if args.remove:
        message = f"Removed {folder}. Restart ComfyUI." if tritons.remove_private() else "There is no private Triton."
    else:
        version = tritons.install_private().version
        message = f"Triton {version}, in {folder}, now compiles the bundled kernels. Restart ComfyUI."
    print(json.dumps({"triton": version, "folder": str(folder)}) if args.json else message)
    return 0
