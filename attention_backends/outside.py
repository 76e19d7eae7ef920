"""What the backends built on an optional package share."""

from __future__ import annotations

import contextlib
import functools
import importlib
import sys
from typing import Any

import torch
from torch import Tensor

from ..system import packages, rocm
from ..system.command import pack_command
from ..system.privacy import shareable
from .backend import Backend

MAX_ERROR_LENGTH = 240
_STAY = contextlib.nullcontext()


def describe_error(error: BaseException) -> str:
    """One line. Triton's errors quote pages of source first, and name the fault last."""
    text = " ".join(shareable(str(error)).split()).rstrip(".")
    if len(text) > MAX_ERROR_LENGTH:
        text = f"{text[: MAX_ERROR_LENGTH // 2]} ... {text[-MAX_ERROR_LENGTH // 2 :]}"
    return f"{type(error).__name__}: {text}" if text else type(error).__name__


def on_device_of(tensor: Tensor) -> contextlib.AbstractContextManager[Any]:
    """These packages launch on the current GPU, or make the tensors' GPU current and leave it so."""
    if tensor.is_cpu or tensor.get_device() == torch.cuda.current_device():
        return _STAY
    return torch.cuda.device(tensor.device)


@functools.cache
def load(package: str) -> Any:
    """The package, or why it cannot be had."""
    if sys.modules.get(package) is None and packages.module_path(package) is None:
        return f"the {package} package is not installed"
    try:
        rocm.prepare_triton()
        return importlib.import_module(package)
    except (Exception, SystemExit) as error:
        return f"{package} fails to import ({describe_error(error)}); `{pack_command('doctor')}` looks for the cause"


_version = functools.cache(packages.installed_version)


def forget() -> None:
    load.cache_clear()
    _version.cache_clear()


class Outside(Backend):
    package: str
    function: str  # the one that is called

    @property
    def module(self) -> Any:
        return load(self.package)

    def why_unavailable(self, device: torch.device) -> str | None:
        if isinstance(self.module, str):
            return self.module
        if not hasattr(self.module, self.function):
            if getattr(self.module, "__file__", "") is None:  # only a folder, which flash-attn-4 makes for itself
                return f"the {self.package} package is not installed"
            return f"the installed {self.package} has no {self.function}; update it"
        return self.why_not_on(device)

    def why_not_on(self, device: torch.device) -> str | None:
        return None if device.type == "cuda" else "it needs an NVIDIA or AMD GPU"

    def build(self) -> str:
        version = _version(self.package)
        return f"{self.package} {version}" if version else ""


class OutsideModule(Outside):
    """One whose module is not named as pip's package is, and may lie inside another."""

    distribution: str  # pip's name

    def why_unavailable(self, device: torch.device) -> str | None:
        if not self.build():  # The module alone shows nothing: flash_attn 2.8 holds an early `cute`.
            return f"the {self.distribution} package is not installed"
        outer = load(self.package.partition(".")[0])
        return outer if isinstance(outer, str) else super().why_unavailable(device)

    def build(self) -> str:
        version = packages.installed_version(self.distribution)
        return f"{self.distribution} {version}" if version else ""
