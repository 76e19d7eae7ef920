"""Checks new wheels without installing them."""

from __future__ import annotations

import importlib
import itertools
import sys
import tempfile
import zipfile
from collections.abc import Sequence
from pathlib import Path

from ...system import rocm
from ...system.child import ChildError, Worker
from .request import TRITON

CHECK_SECONDS = 900  # The Triton build compiles and autotunes each case.
# Relative error that right kernels stay far below, and wrong ones far above.
TOLERANCE = {"float16": 5e-3, "bfloat16": 3e-2}
HEAD_SIZES = (64, 128)


class BadWheel(Exception):
    """The wheels are incomplete, or their attention is wrong."""


def check_contents(wheels: Sequence[Path], backend: str) -> None:
    names = []
    for wheel in wheels:
        try:
            with zipfile.ZipFile(wheel) as archive:
                names += archive.namelist()
        except (OSError, zipfile.BadZipFile) as error:
            raise BadWheel(f"{wheel.name} cannot be read: {error}") from None
    for part in (
        "flash_attn/flash_attn_interface.py",
        "aiter/ops/triton/" if backend == TRITON else "flash_attn_2_cuda",
    ):
        if not any(name.startswith(part) for name in names):
            raise BadWheel(f"the build left no wheel that holds {part}")


def check_results(wheels: Sequence[Path], backend: str, device: str) -> float:
    """The largest relative error against float32 attention, from a child process that sees these wheels first."""
    variables = {"FLASH_ATTENTION_TRITON_AMD_ENABLE": "TRUE" if backend == TRITON else None, "AITER_TRITON_ONLY": "1"}
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder, Worker(variables) as worker:
        for wheel in wheels:
            with zipfile.ZipFile(wheel) as archive:
                archive.extractall(folder)
        try:
            function = "tools.flash_build.wheel_check:compare_with_reference"
            return float(worker.call(function, CHECK_SECONDS, folder=folder, backend=backend, device=device))
        except ChildError as error:
            raise BadWheel(str(error).splitlines()[0].removeprefix("BadWheel: ")) from None


def compare_with_reference(folder: str, backend: str, device: str) -> float:
    """The child's side."""
    sys.path.insert(0, folder)  # The portable Python ignores PYTHONPATH.
    rocm.prepare_triton()
    import torch

    if backend != TRITON:
        importlib.import_module("flash_attn_2_cuda")  # flash_attn would hide its failure, and use Triton.
    flash_attn = importlib.import_module("flash_attn")
    generator, worst = torch.Generator().manual_seed(0), 0.0
    for (dtype, tolerance), head_size in itertools.product(TOLERANCE.items(), HEAD_SIZES):
        q, k, v = (
            torch.randn(2, n, 4, head_size, generator=generator).to(getattr(torch, dtype)) for n in (333, 277, 277)
        )
        weights = torch.einsum("bqhd,bkhd->bhqk", q.float(), k.float()).mul(head_size**-0.5).softmax(-1)
        expected = torch.einsum("bhqk,bkhd->bqhd", weights, v.float())
        actual = flash_attn.flash_attn_func(q.to(device), k.to(device), v.to(device)).float().cpu()
        error = ((actual - expected).norm() / expected.norm()).item()
        if not error <= tolerance:
            raise BadWheel(f"wrong output in {dtype} at head size {head_size}: relative error {error:.2g}")
        worst = max(worst, error)
    return worst
