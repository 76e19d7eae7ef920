"""What the tuner has found so far on this GPU, so that it can resume."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from ...attention_backends import stores
from ...kernels.tile import Tile
from .report import BackendWinner, TileWinner

DIED = "the tuner ended while this tile ran"


class Entry(NamedTuple):
    """A tile's trial in a search; or, without a tile, a conclusion that was drawn."""

    topic: str
    tile: Tile | None
    seconds: float | None
    fault: str
    result: dict[str, Any]


class Journal:
    def __init__(self, device: torch.device) -> None:
        self._store = stores.store(device, "tuner_journal", _parse)

    def trials(self, topic: str) -> dict[Tile, Entry]:
        return {entry.tile: entry for entry in self._store.entries().values() if entry.topic == topic and entry.tile}

    def record(self, topic: str, tile: Tile, seconds: float | None = None, fault: str = "") -> None:
        entry = {"topic": topic, "tile": dataclasses.asdict(tile), "seconds": seconds, "fault": fault}
        self._store.put(f"{topic} | {tile}", entry)

    @contextlib.contextmanager
    def trying(self, topic: str, tile: Tile) -> Iterator[None]:
        """A tile that takes the whole machine down is found guilty beforehand, and is not tried again."""
        self.record(topic, tile, fault=DIED)
        try:
            yield
        except BaseException:
            self._store.remove([f"{topic} | {tile}"])
            raise

    def retry(self, topic: str) -> None:
        """Forget a search's trials, but for those that may have taken the machine down."""
        self._store.remove([f"{topic} | {tile}" for tile, entry in self.trials(topic).items() if entry.fault != DIED])

    def conclusion(self, topic: str) -> dict[str, Any]:
        entry = self._store.entries().get(topic)
        return entry.result if entry else {}

    def conclude(self, topic: str, result: dict[str, Any]) -> None:
        self._store.put(topic, {"topic": topic, "result": result})

    def clear(self) -> None:
        self._store.remove(self._store.entries())


def _parse(stored: Any) -> Entry:
    tile = Tile(**stored["tile"]) if "tile" in stored else None
    seconds = None if stored.get("seconds") is None else float(stored["seconds"])
    if "winner" in stored.get("result", {}):
        (TileWinner if "trials" in stored["result"] else BackendWinner)(**stored["result"]["winner"])
    return Entry(str(stored["topic"]), tile, seconds, str(stored.get("fault", "")), dict(stored.get("result", {})))
