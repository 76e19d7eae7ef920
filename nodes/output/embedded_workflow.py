"""The copy of the workflow that ComfyUI writes into the images of a run."""

from __future__ import annotations

import contextlib
from typing import Any


def set_property(extra_pnginfo: Any, execution_id: str, name: str, value: Any) -> None:
    """An execution id is "7", or "3:7" for node 7 inside subgraph node 3."""
    # A script sends no workflow, or whatever it likes.
    with contextlib.suppress(KeyError, TypeError, AttributeError):
        graph = workflow = extra_pnginfo["workflow"]
        *parents, last = execution_id.split(":")
        for parent in parents:
            graph = _by_id(workflow["definitions"]["subgraphs"])[_by_id(graph["nodes"])[parent]["type"]]
        _by_id(graph["nodes"])[last].setdefault("properties", {})[name] = value


def _by_id(entries: list[dict[str, Any]]) -> dict[str, Any]:
    return {str(entry["id"]): entry for entry in entries}
