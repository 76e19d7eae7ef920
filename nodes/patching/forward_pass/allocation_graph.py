"""Keeps the backends out of the graph in which ComfyUI's dynamic VRAM records a model's allocations.

The graph expects each block to allocate the same on every step, and one failed allocation ends it for good. Races,
checks and retries do neither. So they run while it is paused, and all that it sees of a call is the output.
"""

from __future__ import annotations

import contextlib
import sys
import threading
from collections.abc import Iterator
from typing import Any

from .swaps import Swap


class _State(threading.local):
    graph: Any = None  # from its start to its end
    depth = 0
    paused = False
    held = False  # paused by us


_state = _State()


def recording() -> bool:
    return _state.graph is not None and not _state.paused


@contextlib.contextmanager
def paused() -> Iterator[None]:
    """What is allocated inside must be freed inside, and nothing else may be."""
    graph = _state.graph
    graph.pause()
    _state.held = True
    try:
        yield
    finally:
        _state.held = False
        graph.resume()


def swaps() -> Iterator[Swap]:
    """comfy-aimdo cannot be asked whether a graph is open or paused, and its pauses do not nest. So we listen in."""
    graph_class = getattr(sys.modules.get("comfy_aimdo.malloc_graph"), "MallocGraph", None)
    if graph_class is None:
        return
    for name, depth in (("__init__", 1), ("push", 1), ("pop", -1), ("abort", None)):
        if hasattr(graph_class, name):
            yield graph_class, name, _counting_scopes(getattr(graph_class, name), depth)
    for name in ("pause", "resume"):
        yield graph_class, name, _noting_pauses(getattr(graph_class, name), name == "pause")


def forget() -> None:
    """At the end of a pass. One that failed leaves its graph open, for ComfyUI to abort when nobody listens."""
    vars(_state).clear()


def _counting_scopes(method: Any, change: int | None) -> Any:
    def counting(graph: Any, *args: Any, **kwargs: Any) -> Any:
        result = method(graph, *args, **kwargs)
        _state.depth = 0 if change is None else max(_state.depth + change, 0)
        _state.graph = graph if _state.depth else None
        return result

    return counting


def _noting_pauses(method: Any, pauses: bool) -> Any:
    def noting(graph: Any, *args: Any, **kwargs: Any) -> None:
        if not _state.held:  # comfy-kitchen pauses and resumes inside its kernels.
            method(graph, *args, **kwargs)
            _state.paused = pauses

    return noting
