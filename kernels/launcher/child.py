"""The compiler's process. It has the chosen Triton and no torch, so it starts quickly and never sees the GPU."""

from __future__ import annotations

import importlib.abc
import importlib.machinery
import importlib.util
import sys
from pathlib import Path
from types import ModuleType
from typing import Any
from unittest import mock


class _NoTorch(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """The kernels' modules import torch for their other half, which never runs here."""

    def find_spec(self, name: str, *_: Any) -> importlib.machinery.ModuleSpec | None:  # type: ignore[override]
        return importlib.machinery.ModuleSpec(name, self, is_package=True) if name.split(".")[0] == "torch" else None

    def exec_module(self, module: ModuleType) -> None:
        names = mock.MagicMock()
        names.Tensor = type("Tensor", (), {})  # Triton compares arguments' types with it.
        vars(module)["__getattr__"] = lambda name: getattr(names, name)


def start(triton_folder: str) -> None:
    sys.meta_path.insert(0, _NoTorch())
    spec = importlib.machinery.PathFinder.find_spec("triton", [str(Path(triton_folder).parent)])
    if spec is None or spec.loader is None:
        raise ImportError(f"{triton_folder} is gone")
    sys.modules["triton"] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules["triton"])


def build(request: dict[str, Any]) -> dict[str, Any]:
    from ...system.gpu import named
    from .binary import to_json
    from .cross_compile import compile_here
    from .request import make_up

    return to_json(compile_here(*make_up(request), request["options"], named(request["arch"])))
