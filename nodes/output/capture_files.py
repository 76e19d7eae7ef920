"""Where captures live in ComfyUI's output folder, and how much they may take."""

from __future__ import annotations

import hashlib
import itertools
import logging
import re
from collections import Counter
from pathlib import Path

import folder_paths

from ...attention_backends.call import Call
from ...system.errors import UserError
from ...tools.harness import captures

SUBFOLDER = "attention_pack/captures"
MEGABYTE = 2**20
CAUGHT_FOLDER, CAUGHT_MEGABYTES = "caught", 2048

log = logging.getLogger(__name__)
_saved: dict[Path, list[Path]] = {}  # by this process, in each folder
_losses: Counter[Path] = Counter()


def root() -> Path:
    return Path(folder_paths.get_output_directory()) / SUBFOLDER


def folder_for(name: str) -> Path:
    if not re.fullmatch(r"\w([\w -]{0,62}\w)?", name) or len(name.encode()) > 255:  # A file system counts bytes.
        raise UserError(
            f"{name[:80]!r} cannot name a capture. Use up to 64 letters, digits, spaces, - and _, in 255 bytes."
        )
    return root() / name


def save(folder: Path, stem: str, call: Call, origin: str, cap_bytes: int) -> Path:
    """Add a file to `folder`, whose captures together stay under the cap. Never replaces one."""
    existing = captures.files_in(folder) if folder.is_dir() else []
    if len(existing) >= captures.MAX_CAPTURES:
        raise UserError(f"the folder holds {captures.MAX_CAPTURES} captures, which is the most")
    names = (f"{stem}{f'_{number}' * (number > 1)}{captures.SUFFIX}" for number in itertools.count(1))
    path = next(folder / name for name in names if not (folder / name).exists())
    captures.write(path, call, origin, max(0, cap_bytes - sum(file.stat().st_size for file in existing)))
    note_saved(folder, path)
    return path


def note_saved(folder: Path, path: Path) -> None:
    _saved.setdefault(folder, []).append(path)


def losses(folder: Path) -> int:
    """How often files that were saved there have gone. Unlike the folder's contents, saving does not change it."""
    if not all(path.exists() for path in _saved.get(folder, ())):
        _losses[folder] += 1
        del _saved[folder]
    return _losses[folder]


def stamp(entry: object) -> str | None:
    """What tells whether the files of an entry have changed. None if there is no such entry."""
    if not isinstance(entry, str) or entry not in listed():
        return None
    path = root() / entry
    files = captures.files_in(path) if path.is_dir() else [path]
    facts = [(file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in files]
    return hashlib.sha256(ascii(facts).encode()).hexdigest()[:16]


def listed() -> list[str]:
    """Every folder of captures and every single one, relative to the root."""
    files = [file.relative_to(root()) for pattern in ("*", "*/*") for file in root().glob(pattern + captures.SUFFIX)]
    folders = {f"{file.parent.as_posix()}/" for file in files if file.parent.name}
    return sorted({*folders, *(file.as_posix() for file in files)})


def resolve(entry: str) -> Path:
    # ComfyUI checks a dropdown's value, but not one that arrives over a link.
    if entry not in listed():
        raise UserError(f"There is no capture {entry[:200]!r} in output/{SUBFOLDER}. Refresh the page and choose one.")
    return root() / entry


def keep_caught_call(call: Call, backend: str) -> str | None:
    """Save the call, and return its path from the output folder. None, with a log line, if it cannot be saved."""
    folder, origin = folder_for(CAUGHT_FOLDER), f"the guard caught {backend}"
    try:
        path = save(folder, backend, call, origin, CAUGHT_MEGABYTES * MEGABYTE)
    except (UserError, RuntimeError) as error:  # After a GPU fault the tensors cannot be read.
        log.warning("Attention Pack: the caught call was not kept in %s: %s", folder, error)
        return None
    return f"{SUBFOLDER}/{CAUGHT_FOLDER}/{path.name}"
