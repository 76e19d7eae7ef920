"""Compiles a call's kernels for a named GPU, which need not be here."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from ...system import tritons
from ...system.gpu import Gpu
from . import compiler
from .cross_compile import compile_here
from .dialect import REAL


@dataclass
class Compiler:
    """A `launch` for `forward` that compiles each kernel and starts none. CPU and meta tensors will do."""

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
        build = compile_here if REAL and triton and not triton.private else compiler.build
        kernel = build(function, arguments, constants, options, self.gpu)
        if all(kernel.hash != known.hash for known in self.kernels):
            self.kernels.append(kernel)
        return kernel
