"""What a caller asks for, and the backend and tile that will serve it."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from time import monotonic
from typing import NamedTuple

from torch import Tensor

from ..kernels.tile import Tile
from ..kernels.watchdog import flops_per_launch
from ..system.gpu import detect
from .backend import Backend, SetAside, Unsupported
from .call import Call
from .guard import incidents
from .pieces import run_in_pieces


class Request(NamedTuple):
    backend: str = "auto"
    strict: bool = False
    tile: Tile | None = None  # set by hand, for the bundled kernels
    full_precision: bool = False  # the model forbids quantising this call


@dataclass(eq=False, slots=True)
class Plan:
    """Serves calls of one exact shape."""

    backend: Backend
    tile: Tile | None = None
    max_pairs: int | None = None  # where the call is too long for one launch
    hand_set: bool = False
    last_rung: bool = True
    fell_back: bool = False
    note: str = ""  # why this is not what was asked for
    avoids: str | None = None  # the backend whose incident the note is about
    uses: int = 0
    checked_at: float = field(default_factory=monotonic)

    def launch(self, call: Call, overflow: Tensor | None = None) -> Tensor:
        if self.max_pairs is None:
            return self.backend.run(call, self.tile, overflow)
        return run_in_pieces(
            lambda piece: self.backend.run(piece, self.tile, overflow), call, self.max_pairs, self.backend.limits.masks
        )


def require_support(backend: Backend, call: Call) -> None:
    if reason := backend.why_unavailable(call.query.device):
        raise Unsupported(reason)
    if reasons := backend.refusals(call):
        raise Unsupported(", and ".join(reasons))


def plan_with(backend: Backend, call: Call, tile: Tile | None) -> Plan:
    plan = Plan(backend, tile)
    if call.query.is_cuda and not backend.kernel and (limit := pairs_per_launch(call)) < call.pairs:
        plan.max_pairs = limit
    return plan


def pairs_per_launch(call: Call) -> int:
    return int(flops_per_launch(detect(call.query.device))) // (2 * (call.key.shape[3] + call.value.shape[3]))


def completed(hand_set: Tile | None, backend: Backend, call: Call) -> Tile | None:
    """A user sets a tile's sizes. How operands are laid out is a matter of the GPU, and stays as on the ladder."""
    if hand_set is None or (top := backend.tiles(call)[0]) is None:
        return hand_set
    return replace(hand_set, transposed_v=top.transposed_v, halved_head=top.halved_head)


def plan_for(backend: Backend, call: Call, hand_set: Tile | None = None) -> Plan:
    """The highest rung of the backend's ladder that the guard has not set aside. Raises Unsupported."""
    require_support(backend, call)
    hand_set = completed(hand_set, backend, call)
    ladder = backend.tiles(call, hand_set)
    obstacles = [incidents.against(backend.name, tile, call) for tile in ladder]
    open_rungs = [tile for tile, incident in zip(ladder, obstacles, strict=True) if incident is None]
    if not open_rungs:
        assert obstacles[0] is not None
        raise SetAside(f"it was set aside, since it {obstacles[0].happening}. {obstacles[0].way_back.rstrip('.')}")
    plan = plan_with(backend, call, open_rungs[0])
    plan.hand_set = hand_set is not None and plan.tile == hand_set
    plan.last_rung = len(open_rungs) == 1
    if obstacles[0]:
        plan.note = f"{backend.name} {obstacles[0].happening}, so it runs with the tile {plan.tile}."
        plan.avoids = backend.name
    elif hand_set and not plan.hand_set:
        plan.note = f"{backend.name} has no use for the hand-set tile."
    return plan
