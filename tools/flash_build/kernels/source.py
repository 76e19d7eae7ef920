"""Composable Kernel's source tree, and its generator of kernels."""

from __future__ import annotations

import re
from pathlib import Path

from ....kernels.composable import HEAD_SIZES
from ....system.errors import UserError
from ...doctor.programs import ask
from ..plan import SUBMODULES, Step
from ..preflight import GENERATOR
from ..request import COMPOSABLE_KERNEL, Request

UPSTREAM = "https://github.com/ROCm/composable_kernel.git"
PINNED_REVISION = "c56c6750d0fc54ed771d532cc92c316423449614"  # the one in flash-attention's pinned revision
# Whole batches, with the log-sum-exp and nothing else. Storing that costs one number a row, and halves the kernels.
WANTED = "*_batch_*_nlogits_nbias_nmask_lse_ndropout*"
FLASH_ATTENTION_RECEIPT = "2"
# The portable Python does not look for modules beside a script.
RUN_SCRIPT = (
    "import os, runpy, sys; del sys.argv[0]; sys.path.insert(0, os.path.dirname(sys.argv[0])); "
    "runpy.run_path(sys.argv[0], run_name='__main__')"
)


class Unfit(Exception):
    """The source is not one that the pack can start kernels from. The message says why, as a clause."""


def tree(request: Request) -> Path:
    """A user may name Composable Kernel's top folder, or that of a flash-attention which holds it."""
    if request.checkout is None:
        return request.source
    for folder in (request.checkout, request.checkout / SUBMODULES[COMPOSABLE_KERNEL]):
        if (folder / GENERATOR / "generate.py").is_file() and (folder / "include/ck_tile").is_dir():
            return folder
    raise UserError(
        f"{request.checkout} is not a checkout of Composable Kernel: it needs {GENERATOR} and include/ck_tile. "
        "Name its top folder, or leave out --source."
    )


def generating_step(source: Path, arch: str, python: tuple[str, ...], folder: Path) -> Step:
    options = ["--targets", arch, "-d", "fwd", "--receipt", FLASH_ATTENTION_RECEIPT, "--filter", WANTED]
    options += ["--optdim", ",".join(map(str, HEAD_SIZES)), "--output_dir", str(folder)]
    script = str(source / GENERATOR / "generate.py")
    return Step(f"Generating the sources for {arch}", (*python, "-B", "-X", "utf8", "-c", RUN_SCRIPT, script, *options))


def compiler_options(source: Path, arch: str) -> list[str]:
    """Left alone, it would cut bf16 off and not round it. Each mode is the one that flash-attention takes there."""
    config = source / "include/ck_tile/core/config.hpp"
    has_quick_rounding = config.is_file() and re.search(
        rb"#define CK_TILE_FLOAT_TO_BFLOAT16_\w+ 5\b", config.read_bytes()
    )
    rounding = 3 if arch.startswith("gfx9") else 5 if has_quick_rounding else 0
    return [
        f"-I{source / 'include'}",
        f"-I{source / GENERATOR}",
        "-DCK_TILE_FMHA_FWD_FAST_EXP2=1",
        f"-DCK_TILE_FLOAT_TO_BFLOAT16_DEFAULT={rounding}",
    ]


def revision(source: Path) -> str:
    """For people. No path, since it goes into reports."""
    # Without a .git of its own, git would answer for some repository further up.
    answer = ask(["git", "-C", str(source), "rev-parse", "--short=8", "HEAD"]) if (source / ".git").exists() else None
    return f"revision {answer.text}" if answer and answer.ok else "unknown revision"
