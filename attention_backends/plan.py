"""What a caller asks for, and the backend and tile that will serve it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ..kernels.configs.tile import Tile
from ..kernels.launcher.watchdog import flops_per_launch
from ..system.errors import UserError
from ..system.gpu import detect
from .backend import Backend
from .call import Call
from .calls.pieces import run_in_pieces


class Request(NamedTuple):
    backend: str = "auto"
    strict: bool = False
    tile: Tile | None = None  # set by hand, for the bundled kernels
    full_precision: bool = False  # the model forbids quantising this call
    max_error: float | None = None  # these two are for `Backend.with_settings`
    density: float | None = None
    waits: bool = False  # outside a forward pass, for each output, so that none with NaN reaches the caller


class Refused(UserError):
    """With `strict`, the backend that was asked for cannot serve the call."""


class Mishandled(Refused):
    """With `strict`, the backend got this one call wrong. It is right on plain inputs, and has not been set aside."""

    def __init__(self, backend: str, what: str) -> None:
        super().__init__(
            f"{backend} cannot run this call: it {what}, though it is right on plain inputs. "
            "Choose another one, or turn strict off."
        )
        self.what = what


@dataclass(eq=False, slots=True)
class Plan:
    """Serves calls of one exact shape."""

    backend: Backend
    tile: Tile | None
    out_shape: tuple[int, ...]
    out_dtype: torch.dtype
    compared: bool  # whether the guard can hold its outputs against the reference
    max_pairs: int | None = None  # where the call is too long for one launch, or too large for the free memory
    hand_set: bool = False
    last_rung: bool = True
    fell_back: bool = False
    handed_over: bool = False  # by design, and so no fallback
    note: str = ""  # why this is not what was asked for
    avoids: str | None = None  # the backend whose incident the note is about
    uses: int = 0  # outside a forward pass
    doubts: int = 0  # so many more calls are each checked
    met_odd_input: bool = False
    odd_streak: int = 0  # how many calls in a row it has got wrong, though it gets plain ones right

    def launch(self, call: Call, overflow: Tensor | None = None) -> Tensor:
        if self.max_pairs is None:
            return self.backend.run(call, self.tile, overflow)
        takes_masks = self.backend.limits.masks and not call.wants_lse  # Some give no log-sum-exp with a mask.
        return run_in_pieces(
            lambda piece: self.backend.run(piece, self.tile, overflow), call, self.max_pairs, takes_masks
        )


def plan_with(backend: Backend, call: Call, tile: Tile | None) -> Plan:
    compared = not (backend.trusted or call.dropout or call.query.dtype == torch.float64)
    plan = Plan(backend, tile, call.out_shape, call.query.dtype, compared)
    if call.query.is_cuda and not backend.kernel and (limit := pairs_per_launch(call)) < call.pairs:
        plan.max_pairs = limit
    return plan


def pairs_per_launch(call: Call) -> int:
    return int(flops_per_launch(detect(call.query.device))) // (2 * (call.key.shape[3] + call.value.shape[3]))
