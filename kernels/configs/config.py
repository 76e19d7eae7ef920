"""The per-GPU configs: one TOML file per family, with a ladder of tiles per kernel and head size."""

from __future__ import annotations

import dataclasses
import difflib
import functools
import json
import math
import sys
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...system.errors import UserError
from ...system.gpu import FAMILIES, Gpu
from ...system.text import read_text
from .. import MAX_HEAD_SIZE, MAX_WIDE_HEAD_SIZE, SPARSE_BLOCK
from .tile import Tile

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

FORMAT_VERSION = 1
DENSE_KERNELS = ("fa2", "sage", "sage_fp8", "sage_int8")
SPARSE = "sparse"
KERNELS = (*DENSE_KERNELS, SPARSE)  # A user's config borrows the shipped rows of any that it leaves out.
# Configs of the second family were written for cards of the first, while those counted among it.
EARLIER_FAMILIES = {"rtx50": "blackwell"}
LENDERS = {"rdna3_5": "rdna3", "ampere": "ada", "rtx50": "ada"}  # of the kernels that a shipped config leaves out
CONFIG_FOLDER = Path(__file__).resolve().parent
SHORT_SEQUENCE = 32  # tokens
# Summing in fp16 takes a scaled copy of V. On an RTX 4090 that is calculated to pay from 700 queries a key on.
FP16_SUMS_QUERIES, FP16_SUMS_KEYS = 2048, 512
MAX_FILE_BYTES = 256 * 1024

_TILE_FIELDS = {field.name: field for field in dataclasses.fields(Tile)}
_TYPE_NAMES = {int: "a whole number", str: "text in quotes", bool: "true or false", list: "a list", dict: "a table"}


class Unsupported(Exception):
    """This family has no config for the kernel or head size. The message says why."""


@dataclass(frozen=True)
class Row:
    """The tiles for head sizes up to `max_head_size`, best first; or none, and why."""

    max_head_size: int
    tiles: tuple[Tile, ...] = ()
    max_keys: int | None = None
    unsupported: str = ""

    @property
    def reach(self) -> tuple[int, float]:
        return self.max_head_size, self.max_keys or math.inf


@dataclass(frozen=True)
class Config:
    family: str
    evidence: str  # how these tiles are known to be good
    kernels: Mapping[str, tuple[Row, ...]]

    def ladder(self, kernel: str, head_size: int, keys: int | None = None) -> tuple[Tile, ...]:
        return self.row(kernel, head_size, keys).tiles

    def row(self, kernel: str, head_size: int, keys: int | None = None) -> Row:
        """The narrowest row that covers the call. Without `keys`, the row for any length."""
        length = math.inf if keys is None else keys
        rows = [
            row for row in self.kernels.get(kernel, ()) if head_size <= row.max_head_size and length <= row.reach[1]
        ]
        if not rows:
            raise Unsupported(f"the {self.family} config has no {kernel} tiles for head size {head_size}")
        row = min(rows, key=lambda row: row.reach)
        if row.unsupported:
            raise Unsupported(row.unsupported)
        return row


def ladder(family: str, kernel: str, head_size: int, keys: int | None = None) -> tuple[Tile, ...]:
    return load(family).ladder(kernel, head_size, keys)


def fits_sparse(tile: Tile) -> bool:
    return tile.block_m == SPARSE_BLOCK and tile.block_n <= SPARSE_BLOCK


def widest_head(kernel: str) -> int:
    return MAX_WIDE_HEAD_SIZE if kernel == "fa2" else MAX_HEAD_SIZE


def is_short(queries: int, keys: int) -> bool:
    return max(queries, keys) <= SHORT_SEQUENCE


def suited(tiles: Sequence[Tile], gpu: Gpu, queries: int, keys: int, has_pair_mask: bool) -> tuple[Tile, ...]:
    """Without those that sum in fp16, where that does not pay. `queries` are all that share a key head."""
    is_long = queries >= FP16_SUMS_QUERIES and keys >= FP16_SUMS_KEYS
    pays = gpu.halves_fp32_sums and is_long and not has_pair_mask
    return tuple(tile for tile in tiles if pays or not tile.fp16_sums) or tuple(tiles)


def short_tile(gpu: Gpu, head_size: int) -> Tile:
    """`fa2`'s tile for many short sequences, as in a motion module. Any tile of a ladder would be mostly padding."""
    if head_size <= (64 if gpu.vendor == "amd" else 160):
        return Tile(16, 16, warps=1, stages=1)
    return Tile(16, 16, warps=2 if head_size <= 96 else 4, stages=1, halved_head=gpu.vendor == "amd")


def pinned_32x16(gpu: Gpu, head_size: int) -> tuple[Tile, ...]:
    """The tuning that Radeon users patch into sageattention: the usual waves_per_eu first, then the other."""
    last = ladder(gpu.family, "sage", head_size)[-1]  # Raises where the kernel cannot run at all.
    if gpu.vendor != "amd":
        # The cap does for NVIDIA what waves_per_eu 4 does for AMD. Larger heads need more for their sums.
        return (Tile(32, 16, warps=2, stages=1, max_registers=128 if head_size <= 128 else 0),)
    # The patch says nothing on how V is stored or the head is split, so those follow the family's smallest tile.
    tile = Tile(32, 16, warps=2, stages=1, transposed_v=last.transposed_v, halved_head=last.halved_head)
    return tuple(dataclasses.replace(tile, waves_per_eu=hint) for hint in ((4, 3) if head_size <= 64 else (3, 4)))


@functools.cache
def load(family: str) -> Config:
    """The shipped config of a family."""
    if family not in FAMILIES:
        raise UserError(f"{family!r} is not a GPU family.{_suggestion(family, FAMILIES)}")
    path = CONFIG_FOLDER / f"{family}.toml"
    config = read(path)
    if config.family != family:
        raise UserError(f"{path}: family: this file must say {family!r}, not {config.family!r}.")
    if family in LENDERS:
        return dataclasses.replace(config, kernels={**load(LENDERS[family]).kernels, **config.kernels})
    return config


def read(path: Path) -> Config:
    text = read_text(path, MAX_FILE_BYTES)
    try:
        return _parse_config(tomllib.loads(text))
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise UserError(f"{path}: not valid TOML: {error}{_quote_line(text, str(error))}") from None
    except UserError as error:
        raise UserError(f"{path}: {error}") from None


def dumps(config: Config) -> str:
    """The text of a config file, which `read` turns back into the same config."""
    lines = [f"version = {FORMAT_VERSION}", f"family = {_toml(config.family)}", f"evidence = {_toml(config.evidence)}"]
    for kernel, rows in config.kernels.items():
        for row in rows:
            lines += ["", f"[[{kernel}]]", f"max_head_size = {row.max_head_size}"]
            if row.max_keys is not None:
                lines.append(f"max_keys = {row.max_keys}")
            if row.unsupported:
                lines.append(f"unsupported = {_toml(row.unsupported)}")
            else:
                lines += ["tiles = [", *(f"    {_inline_table(tile)}," for tile in row.tiles), "]"]
    return "\n".join(lines) + "\n"


def _toml(value: object) -> str:
    # JSON's scalars are TOML's, but for DEL, which TOML wants escaped.
    return json.dumps(value, ensure_ascii=False).replace("\x7f", "\\u007f")


def _inline_table(tile: Tile) -> str:
    values = {name: value for name, value in dataclasses.asdict(tile).items() if value != _TILE_FIELDS[name].default}
    return "{ " + ", ".join(f"{name} = {_toml(value)}" for name, value in values.items()) + " }"


def _parse_config(table: dict[str, Any]) -> Config:
    if isinstance(version := table.get("version"), int) and version != FORMAT_VERSION:
        raise UserError(f"version: this pack reads version {FORMAT_VERSION}, not {version}. Update the pack.")
    types = {"version": int, "family": str, "evidence": str, **dict.fromkeys(KERNELS, list)}
    _check_table(table, "", types, optional=KERNELS)
    if table["family"] not in FAMILIES:
        raise UserError(f"family: {table['family']!r} is not a GPU family.{_suggestion(table['family'], FAMILIES)}")
    if not table["evidence"].strip():
        raise UserError("evidence: say how these tiles are known: measured, emulated or compile-checked.")
    kernels = {kernel: _parse_rows(table[kernel], kernel) for kernel in KERNELS if kernel in table}
    return Config(table["family"], table["evidence"], kernels)


def _parse_rows(tables: list[Any], kernel: str) -> tuple[Row, ...]:
    if not tables:
        raise UserError(f'{kernel}: give at least one [[{kernel}]] row, with tiles or with unsupported = "why".')
    rows: list[Row] = []
    for number, table in enumerate(tables, 1):
        row = _parse_row(table, f"{kernel}[{number}]", widest_head(kernel))
        if any(row.reach == earlier.reach for earlier in rows):
            raise UserError(f"{kernel}[{number}].max_head_size: an earlier row covers the same calls. Remove one.")
        if kernel == SPARSE and not all(map(fits_sparse, row.tiles)):
            raise UserError(f"{kernel}[{number}].tiles: block_m must be {SPARSE_BLOCK} here, and block_n no more.")
        rows.append(row)
    return tuple(rows)


def _parse_row(table: Any, where: str, widest: int) -> Row:
    types = {"max_head_size": int, "max_keys": int, "tiles": list, "unsupported": str}
    _check_table(table, where, types, optional=("max_keys", "tiles", "unsupported"))
    if not 1 <= table["max_head_size"] <= widest:
        raise UserError(f"{where}.max_head_size: must be from 1 to {widest}, not {table['max_head_size']}.")
    if table.get("max_keys", 1) < 1:
        raise UserError(f"{where}.max_keys: must be at least 1. Leave it out to cover any length.")
    unsupported = table.get("unsupported", "").strip()
    if bool(table.get("tiles")) == bool(unsupported):
        raise UserError(f'{where}.tiles: give either at least one tile, or unsupported = "why".')
    tiles = (_parse_tile(tile, f"{where}.tiles[{number}]") for number, tile in enumerate(table.get("tiles", ()), 1))
    return Row(table["max_head_size"], tuple(tiles), table.get("max_keys"), unsupported)


def _parse_tile(table: Any, where: str) -> Tile:
    defaults = {name: field.default for name, field in _TILE_FIELDS.items() if field.default is not dataclasses.MISSING}
    _check_table(table, where, {name: type(defaults.get(name, 0)) for name in _TILE_FIELDS}, optional=defaults)
    try:
        return Tile(**table)
    except UserError as error:
        raise UserError(f"{where}: {error}") from None


def _check_table(table: Any, where: str, types: Mapping[str, type], optional: Collection[str] = ()) -> None:
    if not isinstance(table, dict):
        raise UserError(f"{where}: must be a table with the keys {', '.join(types)}, not {table!r}.")
    prefix = f"{where}." if where else ""
    for key, value in table.items():
        if key not in types:
            raise UserError(f"{prefix}{key}: unknown key.{_suggestion(key, types)}")
        if type(value) is not types[key]:
            wanted = f"rows headed [[{key}]]" if key in KERNELS else _TYPE_NAMES[types[key]]
            raise UserError(f"{prefix}{key}: must be {wanted}, not {value!r}.")
    for key in types:
        if key not in table and key not in optional:
            raise UserError(f"{prefix}{key}: missing. Add it.")


def _suggestion(word: str, choices: Collection[str]) -> str:
    close = difflib.get_close_matches(word.lower().removeprefix("num_"), choices, n=1)
    return f" Did you mean {close[0]!r}?" if close else f" Use one of: {', '.join(choices)}."


def _quote_line(text: str, message: str) -> str:
    """The line that a TOML error points at, so that the message shows the key."""
    number = message.rpartition("(at line ")[2].partition(",")[0]
    lines = text.split("\n")
    return f": {lines[int(number) - 1].strip()[:200]}" if number.isdigit() and int(number) <= len(lines) else ""
