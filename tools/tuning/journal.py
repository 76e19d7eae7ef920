"""What the tuner has found so far on this GPU, so that it can resume."""

from __future__ import annotations

import contextlib
import dataclasses
from typing import Any, NamedTuple

import torch

from ...attention_backends.guard import markers
from ...attention_backends.state import stored
from ...kernels.configs.tile import Tile
from ...system.state import DAMAGE
from .report import BackendWinner, TileWinner

DIED = "the tuner ended while this tile ran"
WHOLE_RUN = "tuning"  # a topic


class Entry(NamedTuple):
    """A tile's trial in a search; or, without a tile, a conclusion that was drawn."""

    topic: str
    tile: Tile | None
    seconds: float | None
    fault: str
    result: dict[str, Any]


class Journal:
    def __init__(self, device: torch.device) -> None:
        self.store = stored.of(device).store("tuner_journal", _parse)
        self._markers = stored.of(device).folder / "tuning"

    def trials(self, topic: str) -> dict[Tile, Entry]:
        entries = list(self.store.entries().values())
        for note in markers.crashes(self._markers):
            with contextlib.suppress(*DAMAGE):
                entries.append(_parse(note))
        return {entry.tile: entry for entry in entries if entry.topic == topic and entry.tile}

    def count_trials(self) -> int:
        return sum(entry.tile is not None for entry in self.store.entries().values())

    def record(self, topic: str, tile: Tile, seconds: float | None = None, fault: str = "") -> None:
        entry = {"topic": topic, "tile": dataclasses.asdict(tile), "seconds": seconds, "fault": fault}
        self.store.put(f"{topic} | {tile}", entry)

    def trying(self, topic: str, tile: Tile) -> contextlib.AbstractContextManager[None]:
        """A tile that twice takes the whole machine down is not tried again. An orderly end does not count."""
        return markers.marking(self._markers, {"topic": topic, "tile": dataclasses.asdict(tile), "fault": DIED})

    def retry(self, topic: str) -> None:
        """Forget a search's trials, but for those that may have taken the machine down."""
        self.store.remove([f"{topic} | {tile}" for tile, entry in self.trials(topic).items() if entry.fault != DIED])

    def conclusion(self, topic: str) -> dict[str, Any]:
        entry = self.store.entries().get(topic)
        return entry.result if entry else {}

    def conclude(self, topic: str, result: dict[str, Any]) -> None:
        self.store.put(topic, {"topic": topic, "result": result})

    def is_unfinished(self) -> bool:
        """Whether the last run was stopped, or ran out of time, with tiles left to try."""
        return bool(self.conclusion(WHOLE_RUN).get("unfinished"))

    def mark_unfinished(self, unfinished: bool) -> None:
        self.conclude(WHOLE_RUN, {"unfinished": unfinished})

    def clear(self) -> None:
        self.store.remove(self.store.entries())
        markers.discard(self._markers)


def _parse(saved: Any) -> Entry:
    tile = Tile(**saved["tile"]) if "tile" in saved else None
    seconds = None if saved.get("seconds") is None else float(saved["seconds"])
    if "winner" in saved.get("result", {}):
        (TileWinner if "trials" in saved["result"] else BackendWinner)(**saved["result"]["winner"])
    return Entry(str(saved["topic"]), tile, seconds, str(saved.get("fault", "")), dict(saved.get("result", {})))
