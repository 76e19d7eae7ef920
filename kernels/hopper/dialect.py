"""Gluon's names, as `kernels/launcher/dialect.py` has Triton's."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ..launcher.dialect import REAL

__all__ = ["gl", "gluon", "hopper", "load_block", "load_rows", "store_block", "thread_barrier"]

if TYPE_CHECKING or REAL:
    from triton.experimental import gluon
    from triton.experimental.gluon import language as gl
    from triton.experimental.gluon.language.nvidia import hopper

    # The second of each pair of names is Triton 3.6's.
    thread_barrier = getattr(gl, "barrier", None) or gl.thread_barrier
    load_block = getattr(hopper.tma, "async_load", None) or hopper.tma.async_copy_global_to_shared
    store_block = getattr(hopper.tma, "async_store", None) or hopper.tma.async_copy_shared_to_global
    load_rows = getattr(hopper.async_copy, "async_load", None) or hopper.async_copy.async_copy_global_to_shared
else:
    from ..launcher import declarations as gluon
    from ..launcher.declarations import language as gl

    hopper = thread_barrier = load_block = store_block = load_rows = None
