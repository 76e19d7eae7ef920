"""Turns this GPU's tuned tiles into a config file for others with that card, and puts such a file to use."""

from __future__ import annotations

import contextlib
import itertools
import shutil
import time
from collections.abc import Iterator
from pathlib import Path

import torch

from ...attention_backends.adapters.bases.bundled import config_family
from ...attention_backends.auto import measurements
from ...attention_backends.state import tuned_tiles
from ...kernels.configs import config, config_file
from ...kernels.configs.config import Config, Row
from ...system.command import pack_command
from ...system.errors import UserError
from ...system.fingerprint import fingerprint
from ...system.gpu import detect
from ...system.state import write_atomically
from .journal import Journal


def export_config(device: torch.device, path: Path) -> None:
    """The file gives each call the ladder that it has here: tuned tiles, then the user's config, then the shipped."""
    if not tuned_tiles.saved(device):
        raise UserError(f"This GPU has no tuned tiles to export. Run `{pack_command('tune')}` first.")
    if path.exists():
        raise UserError(f"{path} exists already. Name a new file.")
    gpu, found = detect(device), fingerprint(device)
    software = f"driver {found['driver']}, torch {found['torch']}, Triton {found['triton']}"
    evidence = f"First tiles measured by the tuner on {found['gpu']} ({software}); the rest as shipped."
    text = config_file.dumps(Config(gpu.family, evidence, {kernel: _rows(device, kernel) for kernel in config.KERNELS}))
    try:
        write_atomically(path, text)
    except OSError as error:
        raise UserError(f"Cannot write {path}: {error.strerror}.") from None


def import_config(device: torch.device, path: Path) -> Path:
    """Returns where it now is. A config that was there is kept beside it."""
    imported, gpu = config_file.read(path), detect(device)
    if imported.family not in (gpu.family, config.EARLIER_FAMILIES.get(gpu.family)):
        raise UserError(f"{path} is for the {imported.family} family of GPUs, and {gpu.name} is of {gpu.family}.")
    target = tuned_tiles.config_path(gpu.family)
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with _copy_kept(target):
            write_atomically(target, config_file.dumps(imported))
    except OSError as error:
        raise UserError(f"Cannot write {target}: {error.strerror}.") from None
    return target


def reset(device: torch.device) -> None:
    """Back to the shipped config and measurements."""
    journal = Journal(device)
    journal.clear()
    journal.store.require_saved()
    for store in (tuned_tiles.store(device), measurements.tuned(device), measurements.raced(device)):
        store.remove(store.entries())
        store.require_saved()
    for path in tuned_tiles.config_paths(device):
        try:
            if path.exists():
                path.rename(_aside(path))
        except OSError as error:
            raise UserError(f"Cannot move {path} aside: {error.strerror}.") from None


@contextlib.contextmanager
def _copy_kept(path: Path) -> Iterator[None]:
    """The file itself stays in use until its successor is whole."""
    kept = _aside(path)
    try:
        if path.exists():
            shutil.copyfile(path, kept)
        yield
    except OSError:
        with contextlib.suppress(OSError):
            kept.unlink()
        raise


def _aside(path: Path) -> Path:
    return path.with_name(f"{path.name}.replaced-{time.time_ns()}")


def _rows(device: torch.device, kernel: str) -> tuple[Row, ...]:
    """One row for each cell between the limits that any source draws, less those that a wider row repeats."""
    shipped, own = config_file.load(config_family(detect(device))), tuned_tiles.own_config(device)
    tuned = [row for row in tuned_tiles.saved(device).values() if row.kernel == kernel]
    limits: list[Row | tuned_tiles.TunedTile] = [
        *shipped.kernels.get(kernel, ()),
        *(own.kernels.get(kernel, ()) if own else ()),
        *tuned,
    ]
    head_sizes = {row.max_head_size for row in limits} | {row.max_head_size // 2 for row in tuned}
    lengths = [*sorted({row.max_keys for row in limits if row.max_keys}), None]

    def row(head_size: int, keys: int | None) -> Row:
        tiles, why = tuned_tiles.ladder(device, kernel, head_size, keys), ""
        try:
            tiles += shipped.ladder(kernel, head_size, keys)
        except config.NoTiles as reason:
            why = "" if tiles else str(reason)
        return Row(head_size, tuple(dict.fromkeys(tiles)), keys, why)

    def by_length(head_size: int) -> list[Row]:
        cells = [row(head_size, keys) for keys in lengths]
        return [[*same][-1] for _, same in itertools.groupby(cells, lambda cell: (cell.tiles, cell.unsupported))]

    bands = [by_length(size) for size in sorted(head_sizes) if 1 <= size <= config.widest_head(kernel)]
    alike = itertools.groupby(bands, lambda band: [(each.max_keys, each.tiles, each.unsupported) for each in band])
    return tuple(each for _, same in alike for each in [*same][-1])
