"""What one selector node asks for."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ....attention_backends.names import SPARSE_NAME, check_name, check_sparsity
from ....kernels.configs.tile import Tile
from ....system.errors import UserError

LAST_STEP = 10_000  # KSampler's own limit


@dataclass(frozen=True)
class Selection:
    backend: str
    cross_backend: str | None = None  # None: the same as `backend`
    start_step: int = 0
    end_step: int = LAST_STEP  # the first step that is no longer covered
    strict: bool = False
    tile: Tile | None = None
    keep_caught_call: bool = False
    max_error: float | None = None  # these three are for sparse_triton
    density: float | None = None
    dense_steps: int | None = None

    def __post_init__(self) -> None:
        # ComfyUI checks a dropdown's value, but not one that arrives over a link.
        for name in self.backends:
            check_name(name)
        check_sparsity(self.max_error, self.density)
        if not 0 <= self.start_step < self.end_step:
            raise UserError(
                f"start_step {self.start_step} and end_step {self.end_step} cover no step. "
                "Steps count from 0, and end_step must be the larger."
            )

    @property
    def backends(self) -> tuple[str, str]:
        """For self attention and for cross attention."""
        return self.backend, self.backend if self.cross_backend is None else self.cross_backend

    @property
    def is_sparse(self) -> bool:
        return SPARSE_NAME in self.backends

    @property
    def covers_all_steps(self) -> bool:
        return self.start_step == 0 and self.end_step >= LAST_STEP

    def covers(self, step: int) -> bool:
        return self.start_step <= step < self.end_step


@dataclass(frozen=True, eq=False)
class Choice:
    """A selection, and who is to hear how it went."""

    selection: Selection
    node_id: str | None = None
    on_report: Callable[[dict[str, Any]], None] | None = None
    by_setting: bool = False  # the always-on setting made it, and no node

    @property
    def is_shown(self) -> bool:
        """Whether the user hears how it went, and not only a program."""
        return self.node_id is not None or self.by_setting
