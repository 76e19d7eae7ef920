"""Has kernels compiled in a child process, where an abort in LLVM costs one kernel and not ComfyUI."""

from __future__ import annotations

import functools
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from ...system import activity, tritons
from ...system.child import ChildError, Worker, describe_compile_failure
from ...system.gpu import Gpu
from . import request
from .binary import Binary
from .cross_compile import compile_here
from .dialect import REAL

COMPILE_SECONDS = 600
IDLE_SECONDS = 60  # Then the process ends, and gives its memory back.
PRIVATE_ENVIRONMENT = {"TRITON_BACKENDS_IN_TREE": "1"}  # and not those that the installed Triton registered


class CompileError(RuntimeError):
    """Triton refused the kernel, crashed on it, or is not there."""


class _Process:
    def __init__(self, triton: tritons.Triton) -> None:
        self._triton = triton
        self._lock = threading.Lock()
        self._worker: Worker | None = None
        self._idle: threading.Timer | None = None

    def build(self, wanted: Mapping[str, Any]) -> Binary:
        with self._lock:
            if self._idle:
                self._idle.cancel()
            try:
                # An idle one is what the system, or the user, ends first when memory is short.
                if self._worker is None or not self._worker.answers(COMPILE_SECONDS):
                    own = PRIVATE_ENVIRONMENT if self._triton.private else {}
                    self._worker = Worker({**tritons.COMPILING_ENVIRONMENT, **own})
                    self._worker.call(
                        "kernels.launcher.child:start", COMPILE_SECONDS, triton_folder=str(self._triton.folder)
                    )
                fields = self._worker.call("kernels.launcher.child:build", COMPILE_SECONDS, request=wanted)
            except BaseException:  # After an interrupt, its late answer would be taken for the next kernel's.
                self._end()
                raise
            self._idle = threading.Timer(IDLE_SECONDS, self.close)
            self._idle.daemon = True
            self._idle.start()
        return Binary.from_json(fields)

    def close(self) -> None:
        with self._lock:
            self._end()

    def _end(self) -> None:
        worker, self._worker = self._worker, None
        if worker:
            worker.close()


_process = functools.cache(_Process)


def build(
    kernel: Any, arguments: Sequence[Any], constants: Mapping[str, Any], options: Mapping[str, Any], gpu: Gpu
) -> Binary:
    """Triton's own cache on disk makes this quick from the second time on."""
    if refusal := tritons.refusal(gpu):
        raise CompileError(refusal)
    triton = tritons.serving(gpu)
    assert triton is not None
    doing = f"Compiling the kernel {kernel.fn.__name__} for {gpu.arch}. It is kept for later runs."
    try:
        with activity.announced(doing):
            return _process(triton).build(request.describe(kernel, arguments, constants, options, gpu))
    except ChildError as error:
        what = f"Triton {triton.version} on {kernel.fn.__name__} for {gpu.arch}"
        raise CompileError(f"{what}: {describe_compile_failure(error)}") from RuntimeError(error.output)


@dataclass
class Compiler:
    """A `launch` that compiles each kernel for `gpu`, which need not be here, and starts none. Meta tensors will do."""

    gpu: Gpu
    kernels: list[Any] = field(default_factory=list)  # each a CompiledKernel or a Binary, in order of first launch

    def __call__(
        self,
        function: Any,
        grid: Sequence[int],
        arguments: Sequence[Any],
        constants: Mapping[str, Any],
        options: Mapping[str, Any],
    ) -> Any:
        triton = tritons.serving(self.gpu)
        make = compile_here if REAL and triton and not triton.private else build
        kernel = make(function, arguments, constants, options, self.gpu)
        if all(kernel.hash != known.hash for known in self.kernels):
            self.kernels.append(kernel)
        return kernel
