"""Makes the kernels' keys in Triton's cache the same in every process."""

from __future__ import annotations

import functools
import importlib
import pkgutil
from pathlib import Path

from .dialect import REAL, triton


@functools.cache
def settle() -> None:
    """Call this before the first compile.

    In Triton 3.6 a kernel's key depends on which of its helpers were hashed before it. A process that starts with
    another kernel would miss all that an earlier one compiled.
    """
    if not REAL:
        return
    kernels = __name__.rsplit(".", 2)[0]
    for module in pkgutil.walk_packages([str(Path(__file__).parents[1])], f"{kernels}."):
        if module.name.startswith(f"{kernels}.hopper."):  # It is one kernel, and the only one that needs Gluon.
            continue
        for member in vars(importlib.import_module(module.name)).values():
            if isinstance(member, triton.JITFunction):
                member.cache_key  # noqa: B018 (computed once, and kept)
