"""Finds the modules that hold PyTorch's attention under a name of their own."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from types import ModuleType
from typing import Any

import torch

PYTORCH_SDPA = torch._C._nn.scaled_dot_product_attention
OWN_PACKAGES = ("torch.", __name__.rsplit(".", 4)[0] + ".")

_names: dict[str, list[str]] = {}  # by module. Each is searched once, since there are thousands.


def holders() -> Iterator[tuple[ModuleType, str]]:
    for module_name in sys.modules.keys() - _names.keys():
        variables = {} if module_name.startswith(OWN_PACKAGES) else _variables(sys.modules.get(module_name))
        _names[module_name] = [name for name, value in list(variables.items()) if value is PYTORCH_SDPA]
    for module_name, names in _names.items():
        for name in names:
            if _variables(module := sys.modules.get(module_name)).get(name) is PYTORCH_SDPA and module:
                yield module, name


def _variables(module: Any) -> dict[str, Any]:
    """Asked in the usual way, a lazy module would load itself."""
    return object.__getattribute__(module, "__dict__") if issubclass(type(module), ModuleType) else {}
