"""What to build, for which cards, and where."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ...kernels import composable
from ...system import gpu
from ...system.command import pack_command
from ...system.errors import UserError
from ..doctor.snapshot import Snapshot

COMPOSABLE_KERNEL, TRITON = BACKENDS = ("ck", "triton")
GIB = 1 << 30
BYTES_PER_JOB = 3 * GIB


@dataclass(frozen=True)
class Request:
    backend: str
    archs: tuple[str, ...]
    folder: Path  # for this backend and these cards alone
    run: str  # names the folder of this run's log and wheels, so that no earlier one is lost
    jobs: int
    checkout: Path | None = None  # the user's own; otherwise the pinned revision is fetched

    @property
    def source(self) -> Path:
        return self.checkout or self.folder / "src"

    @property
    def output(self) -> Path:
        return self.folder / self.run

    @property
    def log(self) -> Path:
        return self.output / "build.log"


def choose_archs(backend: str, named: str | None, snapshot: Snapshot) -> tuple[str, ...]:
    """The cards that the user named, or else the one that is here. Refuses those that the backend does not support."""
    if named is None:
        radeons = [card for card in (snapshot.trials.gpus if snapshot.trials else ()) if card.arch.startswith("gfx")]
        if not radeons and backend == TRITON:
            return ()  # Its kernels compile when they first run.
        if not radeons:
            raise UserError(
                "torch sees no AMD GPU here, so name the card, such as --arch gfx1100. "
                f"If there is one, `{pack_command('doctor')}` says why it is not seen."
            )
        named = min(radeons, key=lambda card: card.integrated).arch
    archs = tuple(dict.fromkeys(gpu.named(name).arch for name in re.split(r"[,;\s]+", named.strip(",; "))))
    for arch in archs:
        if not arch.startswith("gfx"):
            raise UserError(
                f"{arch} is an NVIDIA GPU, and this builds for AMD's. Use fa2_triton, or flash_attn's CUDA wheel."
            )
        if backend == COMPOSABLE_KERNEL and arch not in composable.ARCHS:
            raise UserError(
                f"Composable Kernel's attention does not support {arch}, only {', '.join(composable.ARCHS)}. Use "
                "fa2_triton or sage_triton there, which need no build, or build flash-attention with --backend triton."
            )
    return archs


def folder_name(backend: str, archs: Sequence[str], torch: str) -> str:
    """Objects are reused when a build is run again, so each card and torch gets its own."""
    return backend if backend == TRITON else "-".join([backend, *archs, "torch" + re.sub(r"[^\w.]", ".", torch)])


def fitting_jobs(free_bytes: int, cores: int) -> int:
    return max(1, min(cores, free_bytes // BYTES_PER_JOB))
