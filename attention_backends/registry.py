"""Finds a backend by name. Each is the `BACKEND` of the file of that name in adapters/."""

from __future__ import annotations

import importlib

import torch

from . import adapters
from .backend import FULL, Backend
from .names import ADAPTER_NAMES

BACKENDS: dict[str, Backend] = {
    name: importlib.import_module(f".{name}", adapters.__name__).BACKEND for name in ADAPTER_NAMES
}


def contenders(device: torch.device, quantized: bool) -> list[Backend]:
    """What `auto`, or with `quantized` `auto_quantized`, chooses among, whether or not it is installed."""
    allowed = (backend for backend in BACKENDS.values() if quantized or backend.precision == FULL)
    return [backend for backend in allowed if backend.competes(device) and not backend.why_only_by_name(device)]
