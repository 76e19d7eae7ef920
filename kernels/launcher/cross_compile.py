"""Compiles in this process for a GPU that is not here, exactly as Triton would specialise a launch on that GPU."""

from __future__ import annotations

import contextlib
import functools
import importlib
import pkgutil
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from ...system import packages
from ...system.fingerprint import cuda_of_driver
from ...system.gpu import Gpu
from .dialect import REAL, TensorDescriptor, triton
from .unsigned_ptx import retyping

COMMON_OPTIONS = {"enable_fp_fusion": True}  # The mainloop counts on FMAs, which Triton is to stop assuming.
WIDEST_SWIZZLE = 128  # bytes


def wave_size(gpu: Gpu) -> int:
    return 64 if gpu.arch.startswith("gfx9") else 32


class _AbsentDriver:
    """All that Triton asks of a driver on its way to the compiler."""

    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu

    def get_current_target(self) -> Any:
        from triton.backends.compiler import GPUTarget

        if self._gpu.vendor == "amd":
            return GPUTarget("hip", self._gpu.arch, wave_size(self._gpu))
        return GPUTarget("cuda", int(self._gpu.arch.removeprefix("sm")), wave_size(self._gpu))

    def get_current_device(self) -> str:
        return self._gpu.arch  # Triton keeps one kernel cache per device, so targets stay apart.

    def get_current_stream(self, device: str) -> None:
        return None


@contextlib.contextmanager
def targeting(gpu: Gpu) -> Iterator[None]:
    """Make Triton see `gpu`. This holds for the whole process, so use it in a child and never inside ComfyUI."""
    from triton import knobs
    from triton.runtime import driver

    if knobs.runtime.interpret:
        raise RuntimeError("Triton cannot compile while TRITON_INTERPRET is set")
    previous = driver._active  # The public `active` would look for a real GPU.
    driver.set_active(_AbsentDriver(gpu))
    try:
        with knobs.amd.scope(), knobs.nvidia.scope():
            _avoid_what_the_card_cannot_run(gpu)
            yield
    finally:
        driver.set_active(previous)


def _avoid_what_the_card_cannot_run(gpu: Gpu) -> None:
    from triton import knobs

    if gpu.arch.startswith("gfx101"):
        # Triton's buffer descriptors lack RDNA's bits here, and such kernels are reported to write nothing.
        knobs.amd.use_buffer_ops = False
    elif gpu.vendor == "nvidia" and (driver := cuda_of_driver()):
        from triton.backends.nvidia.compiler import get_ptxas

        # On Linux, Triton 3.7 and later assemble for Blackwell with CUDA 13, which a CUDA 12 driver cannot load.
        if packages.release(get_ptxas(int(gpu.arch.removeprefix("sm"))).version)[0] > driver:
            knobs.nvidia.ptxas_blackwell = knobs.nvidia.ptxas.path


def _for_gluon(descriptor: TensorDescriptor) -> Any:
    """Gluon wants to be told a block's layout in shared memory. This is the one that its products can read."""
    from triton.experimental.gluon import language as gl
    from triton.experimental.gluon.nvidia import hopper

    block, size = descriptor.block_shape, descriptor.base.dtype.itemsize
    layout = gl.NVMMASharedLayout(min(block[-1] * size, WIDEST_SWIZZLE), 8 * size, rank=len(block))
    return hopper.TensorDescriptor(descriptor.base, list(descriptor.shape), list(descriptor.strides), block, layout)


def compile_here(
    function: Any, arguments: Sequence[Any], constants: Mapping[str, Any], options: Mapping[str, Any], gpu: Gpu
) -> Any:
    """With this process's Triton, whose own binder specialises the arguments. Returns its CompiledKernel."""
    from triton.compiler import CompilationError

    with targeting(gpu), retyping() if gpu.vendor == "nvidia" else contextlib.nullcontext():
        settle_cache_keys()
        if function.is_gluon():
            arguments = [_for_gluon(each) if type(each) is TensorDescriptor else each for each in arguments]
        try:
            return function.run(*arguments, **constants, **options, **COMMON_OPTIONS, grid=None, warmup=True)
        except CompilationError as error:
            innermost = error  # Each caller of the failing function wraps it in an error that gives no reason.
            while isinstance(innermost.__cause__, CompilationError):
                innermost = innermost.__cause__
            raise innermost from None


@functools.cache
def settle_cache_keys() -> None:
    """Makes the kernels' keys in Triton's cache the same in every process. Call it before the first compile.

    In Triton 3.6 a kernel's key depends on which of its helpers were hashed before it. A process that starts with
    another kernel would miss all that an earlier one compiled.
    """
    if not REAL:
        return
    kernels = __name__.rsplit(".", 2)[0]
    for module in pkgutil.walk_packages([str(Path(__file__).parents[1])], f"{kernels}."):
        # Hopper's is one kernel, and the only one that needs Gluon. The configs hold none.
        if module.name.startswith((f"{kernels}.hopper.", f"{kernels}.configs.")):
            continue
        for member in vars(importlib.import_module(module.name)).values():
            if isinstance(member, triton.JITFunction):
                member.cache_key  # noqa: B018 (computed once, and kept)
