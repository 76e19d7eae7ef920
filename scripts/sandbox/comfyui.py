"""Importing this makes ComfyUI importable in this process. It must come before any import from `comfy`."""

import importlib
import sys

import torch

from .locations import comfyui_path

if "comfy.model_management" not in sys.modules:
    sys.path.append(str(comfyui_path()))
    importlib.import_module("comfy.cli_args").args.cpu = not torch.cuda.is_available()
