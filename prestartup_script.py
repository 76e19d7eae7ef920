"""ComfyUI runs this before it imports its attention, or any pack, either of which may look for `sageattention`."""

import importlib
import importlib.util
import os
import sys
from pathlib import Path

import folder_paths
from comfy.cli_args import args


def offer_sageattention() -> None:
    # Under the name that ComfyUI will give the pack, so that the nodes and the stand-in share one guard.
    folder = os.path.dirname(__file__)
    name = folder.replace(".", "_x_")
    spec = importlib.util.spec_from_file_location(name, Path(folder, "__init__.py"))
    assert spec is not None
    assert spec.loader is not None
    sys.modules[name] = package = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(package)
    stand_in = importlib.import_module(f"{name}.integrations.sageattention")
    settings = Path(folder_paths.get_user_directory(), "default", "comfy.settings.json")
    if stand_in.wanted(None if args.multi_user else settings):
        stand_in.offer()


offer_sageattention()
