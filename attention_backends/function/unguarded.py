"""One backend and one tile, with no fallback, ladder or guard: for the tuner and the doctor, in child processes."""

from __future__ import annotations

from ...kernels.configs.tile import Tile
from ..backend import Unsupported, require_support
from ..call import Call
from ..names import AUTO_NAMES, check_name
from ..plan import Plan, plan_with
from ..registry import BACKENDS


def prepare(name: str, call: Call, tile: Tile | None = None, density: float | None = None) -> Plan:
    """A plan to `launch(call)`, whatever the guard has set aside. Without `tile`, the top of the ladder.

    Raises Unsupported, with the reason.
    """
    check_name(name)
    if name in AUTO_NAMES:
        raise Unsupported("it is a choice among the other backends")
    backend = BACKENDS[name].with_settings(None, density)
    require_support(backend, call)
    return plan_with(backend, call, backend.tiles(call, tile)[0])
