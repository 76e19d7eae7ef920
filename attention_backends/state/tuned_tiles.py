"""Tiles that go ahead of the shipped ladder: the tuner's, then those of a config file that the user put in."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch

from ...kernels import is_wide
from ...kernels.configs import config, config_file
from ...kernels.configs.tile import Tile
from ...system import state
from ...system.gpu import detect
from . import stored


class TunedTile(NamedTuple):
    """Serves head sizes above half of `max_head_size`: smaller ones want other tiles."""

    kernel: str
    max_head_size: int
    max_keys: int | None
    tile: Tile

    def covers(self, kernel: str, head_size: int, keys: float) -> bool:
        fits = self.max_head_size // 2 < head_size <= self.max_head_size
        is_as_wide = is_wide(head_size) == is_wide(self.max_head_size)  # Other kernels run those.
        return kernel == self.kernel and fits and is_as_wide and keys <= (self.max_keys or math.inf)


def store(device: torch.device) -> state.Store[TunedTile]:
    return stored.of(device).store("tiles", _parse)


def save(device: torch.device, kernel: str, max_head_size: int, tile: Tile, max_keys: int | None = None) -> None:
    entry = {"kernel": kernel, "max_head_size": max_head_size, "max_keys": max_keys, "tile": dataclasses.asdict(tile)}
    store(device).put(f"{kernel} {max_head_size} {max_keys or 'any'}", entry)


def saved(device: torch.device) -> Mapping[str, TunedTile]:
    return store(device).entries()


def clear(device: torch.device) -> None:
    store(device).remove(saved(device))


def config_path(family: str) -> Path:
    return state.home() / "configs" / f"{family}.toml"


def config_paths(device: torch.device) -> list[Path]:
    """Where this GPU's config may be. The first that exists counts."""
    family = detect(device).family
    return [config_path(each) for each in (family, config.EARLIER_FAMILIES.get(family)) if each]


def own_config(device: torch.device) -> config.Config | None:
    """Raises UserError, with the file and the key, if it is mistyped."""
    for path in config_paths(device):
        try:
            status = path.stat()
        except OSError:
            continue
        return _read_config(path, status.st_mtime_ns, status.st_size)
    return None


def ladder(device: torch.device, kernel: str, head_size: int, keys: int | None) -> tuple[Tile, ...]:
    rows = [row for row in saved(device).values() if row.covers(kernel, head_size, keys or math.inf)]
    narrowest = min(rows, key=lambda row: (row.max_head_size, row.max_keys or math.inf), default=None)
    tuned = (narrowest.tile,) if narrowest else ()
    try:
        own = own_config(device)
        return (*tuned, *own.ladder(kernel, head_size, keys)) if own else tuned
    except config.NoTiles:
        return tuned


@functools.lru_cache(maxsize=8)
def _read_config(path: Path, *_stamp: int) -> config.Config:
    return config_file.read(path)


def _parse(entry: Any) -> TunedTile:
    if entry["kernel"] not in config.KERNELS:
        raise ValueError("no such kernel")
    max_keys = None if entry["max_keys"] is None else int(entry["max_keys"])
    return TunedTile(entry["kernel"], int(entry["max_head_size"]), max_keys, Tile(**entry["tile"]))
