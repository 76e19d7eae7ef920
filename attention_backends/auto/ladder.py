"""Makes a backend's plan for a call, from the best of its tiles that the guard has not set aside."""

from __future__ import annotations

from dataclasses import replace

from ...kernels.configs.tile import Tile
from ..backend import Backend, SetAside, require_support
from ..call import Call
from ..guard import incidents
from ..plan import Plan, plan_with


def completed(hand_set: Tile | None, backend: Backend, call: Call) -> Tile | None:
    """A user sets a tile's sizes. How operands are laid out is a matter of the GPU, and stays as on the ladder."""
    if hand_set is None or (top := backend.tiles(call)[0]) is None:
        return hand_set
    return replace(hand_set, transposed_v=top.transposed_v, halved_head=top.halved_head)


def plan_for(backend: Backend, call: Call, hand_set: Tile | None = None) -> Plan:
    """Raises Unsupported."""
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
