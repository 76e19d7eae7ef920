"""Makes the kernels' keys in Triton's cache the same in every process."""

from __future__ import annotations

import functools
import importlib

import triton

KERNEL_MODULES = ("attention", "masks", "narrow", "quantize", "transpose")


@functools.cache
def settle() -> None:
    """Call this before the first compile.

    In Triton 3.6 a kernel's key depends on which of its helpers were hashed before it. A process that starts with
    another kernel would miss all that an earlier one compiled.
    """
    for name in KERNEL_MODULES:
        for member in vars(importlib.import_module(f".{name}", __package__)).values():
            if isinstance(member, triton.JITFunction):
                member.cache_key  # noqa: B018 (computed once, and kept)
