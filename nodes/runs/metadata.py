"""What a saved image records of the attention that made it."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterable, Iterator
from typing import Any

import comfy.model_management

from ... import __version__
from ...system.fingerprint import fingerprint
from ..output import events
from .record import Result, Run

KEY = "attention_pack"
VERSION = 1


def describe(run: Run, node_ids: Iterable[str]) -> dict[str, Any] | None:
    """None where the pack had no part in those nodes' work. It holds no message, and so no path and no name."""
    ran = [
        _described(node_id, result)
        for node_id in sorted(node_ids)
        for result in run.results.get(node_id, ())
        if result.kind in (events.RAN, events.ALWAYS_ON_RAN)
    ]
    if not ran:
        return None
    machine = fingerprint(comfy.model_management.get_torch_device())
    return {"version": VERSION, "pack": __version__, "machine": machine, "always_on": run.always_on, "ran": ran}


def _described(node_id: str, result: Result) -> dict[str, Any]:
    assert result.selection is not None
    fields, data = dataclasses.asdict(result.selection), result.data
    asked = {
        each.name: fields[each.name]
        for each in dataclasses.fields(result.selection)
        if fields[each.name] != each.default
    }
    return {"node": node_id, "part": data["part"], "selector": data["node_id"], "asked": asked, "calls": data["calls"]}


@contextlib.contextmanager
def offered(
    description: dict[str, Any] | None, extra_data: dict[str, Any], node_class: Any
) -> Iterator[dict[str, Any]]:
    """Yields the `extra_data` for one node. Those that save files write each entry of its `extra_pnginfo`."""
    entries = extra_data.get("extra_pnginfo")
    if description and isinstance(entries, dict) and entries:
        entries[KEY] = description  # In place, since some packs add entries for later nodes.
        try:
            yield extra_data
        finally:
            entries.pop(KEY, None)
    elif description and not entries and _is_comfyuis_own(node_class):
        # A script sends no entries. Other packs' nodes take any as a promise of the workflow.
        yield {**extra_data, "extra_pnginfo": {KEY: description}}
    else:
        yield extra_data


def _is_comfyuis_own(node_class: Any) -> bool:
    return not (getattr(node_class, "RELATIVE_PYTHON_MODULE", None) or "").startswith("custom_nodes")
