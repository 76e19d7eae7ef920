"""Triton's names, for the kernels' modules: they import them from here, and never from Triton.

A process that only launches needs no more of Triton than `declarations` has. So it works where the installed Triton
is too old, broken or absent, and leaves that one alone.
"""

from __future__ import annotations

import os
import sys
from typing import TYPE_CHECKING

from ...system import packages, tritons

__all__ = ["INTERPRETING", "REAL", "TensorDescriptor", "tl", "triton"]


def _takes_installed_triton() -> bool:
    installed = tritons.installed()
    if installed is None or packages.release(installed.version) < packages.OLDEST_TRITON:
        return False
    return "triton" in sys.modules or "TRITON_INTERPRET" in os.environ or tritons.private() is None


REAL = _takes_installed_triton()

if TYPE_CHECKING or REAL:
    import triton
    import triton.language as tl
    from triton.tools.tensor_descriptor import TensorDescriptor
else:
    from . import declarations as triton
    from .declarations import TensorDescriptor
    from .declarations import language as tl

INTERPRETING = REAL and bool(triton.knobs.runtime.interpret)
