"""Configs as TOML files: the shipped one of each family, and users' own."""

from __future__ import annotations

import dataclasses
import difflib
import functools
import json
import sys
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, get_type_hints

import pydantic

from ...system.errors import UserError
from ...system.gpu import FAMILIES
from ...system.text import read_text
from .. import SPARSE_BLOCK
from .config import KERNELS, SPARSE, Config, Row, fits_sparse, widest_head
from .tile import Tile

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

FORMAT_VERSION = 1
LENDERS = {"rdna3_5": "rdna3", "ampere": "ada", "rtx50": "ada"}  # of the kernels that a shipped config leaves out
CONFIG_FOLDER = Path(__file__).resolve().parent
MAX_FILE_BYTES = 256 * 1024

_TILE_DEFAULTS = {field.name: field.default for field in dataclasses.fields(Tile)}
_WANTED = {  # by pydantic's name for the error
    "int_type": "a whole number",
    "string_type": "text in quotes",
    "bool_type": "true or false",
    "list_type": "a list",
}


def _table(name: str, /, **keys: Any) -> Any:
    """Each key is its type and its default, or `...` if it must be given."""
    return pydantic.create_model(name, __config__=pydantic.ConfigDict(strict=True, extra="forbid"), **keys)


_TileTable: Any = _table(
    "Tile",
    **{
        name: (kind, ... if _TILE_DEFAULTS[name] is dataclasses.MISSING else _TILE_DEFAULTS[name])
        for name, kind in get_type_hints(Tile).items()
    },
)
_RowTable: Any = _table(
    "Row", max_head_size=(int, ...), max_keys=(int, None), tiles=(list[_TileTable], []), unsupported=(str, "")
)
_File = _table(
    "Config",
    version=(int, ...),
    family=(str, ...),
    evidence=(str, ...),
    **dict.fromkeys(KERNELS, (list[_RowTable], None)),
)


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
    values = {name: value for name, value in dataclasses.asdict(tile).items() if value != _TILE_DEFAULTS[name]}
    return "{ " + ", ".join(f"{name} = {_toml(value)}" for name, value in values.items()) + " }"


def _parse_config(table: dict[str, Any]) -> Config:
    if isinstance(version := table.get("version"), int) and version != FORMAT_VERSION:
        raise UserError(f"version: this pack reads version {FORMAT_VERSION}, not {version}. Update the pack.")
    try:
        file = _File.model_validate(table)
    except pydantic.ValidationError as error:
        # A misspelt key is also a missing one, and the spelling is what helps.
        raise UserError(_explain(min(error.errors(), key=lambda each: each["type"] == "missing"))) from None
    if file.family not in FAMILIES:
        raise UserError(f"family: {file.family!r} is not a GPU family.{_suggestion(file.family, FAMILIES)}")
    if not file.evidence.strip():
        raise UserError("evidence: say how these tiles are known: measured, emulated or compile-checked.")
    kernels = {kernel: _parse_rows(getattr(file, kernel), kernel) for kernel in KERNELS if kernel in table}
    return Config(file.family, file.evidence, kernels)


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
    if not 1 <= table.max_head_size <= widest:
        raise UserError(f"{where}.max_head_size: must be from 1 to {widest}, not {table.max_head_size}.")
    if table.max_keys is not None and table.max_keys < 1:
        raise UserError(f"{where}.max_keys: must be at least 1. Leave it out to cover any length.")
    unsupported = table.unsupported.strip()
    if bool(table.tiles) == bool(unsupported):
        raise UserError(f'{where}.tiles: give either at least one tile, or unsupported = "why".')
    tiles = []
    for number, tile in enumerate(table.tiles, 1):
        try:
            tiles.append(Tile(**dict(tile)))
        except UserError as error:
            raise UserError(f"{where}.tiles[{number}]: {error}") from None
    return Row(table.max_head_size, tuple(tiles), table.max_keys, unsupported)


def _explain(error: Mapping[str, Any]) -> str:
    """One of pydantic's errors, with the key's path as users count it, and the fix."""
    path, kind = error["loc"], error["type"]
    where = "".join(f"[{part + 1}]" if isinstance(part, int) else f".{part}" for part in path)[1:]
    keys = (_File, _RowTable, _TileTable)[len(path) // 2].model_fields
    if kind == "missing":
        return f"{where}: missing. Add it."
    if kind == "extra_forbidden":
        return f"{where}: unknown key.{_suggestion(path[-1], keys)}"
    if where in KERNELS:
        wanted = f"rows headed [[{where}]]"
    else:
        wanted = _WANTED.get(kind, f"a table with the keys {', '.join(keys)}")
    return f"{where}: must be {wanted}, not {error['input']!r}."


def _suggestion(word: str, choices: Collection[str]) -> str:
    close = difflib.get_close_matches(word.lower().removeprefix("num_"), choices, n=1)
    return f" Did you mean {close[0]!r}?" if close else f" Use one of: {', '.join(choices)}."


def _quote_line(text: str, message: str) -> str:
    """The line that a TOML error points at, so that the message shows the key."""
    number = message.rpartition("(at line ")[2].partition(",")[0]
    lines = text.split("\n")
    return f": {lines[int(number) - 1].strip()[:200]}" if number.isdigit() and int(number) <= len(lines) else ""
