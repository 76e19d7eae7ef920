"""A file that outlives a risky launch only if the process dies in it.

Its owner holds a lock beside it. The system frees the lock when the process dies, so a marker whose lock can be
taken is a death, however process ids are reused. A crash and a forced kill leave the same marker, so it takes two
with the same note to make a crash, but for a GPU whose crash costs a reset. An orderly end does not count.
"""

from __future__ import annotations

import contextlib
import json
import os
import sys
import uuid
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ...system import child, state
from . import orderly_end

DEATHS_OF_A_CRASH = 2
_PROCESS = uuid.uuid4().hex


class Death(NamedTuple):
    path: Path
    note: dict[str, Any] | None  # None: the marker is damaged, or the end was orderly
    needed: int = DEATHS_OF_A_CRASH


@contextlib.contextmanager
def marking(folder: Path, note: dict[str, Any], deaths: int = DEATHS_OF_A_CRASH) -> Iterator[None]:
    """Coming through alive also clears an earlier death with this note.

    A worker's parent sees its crashes, and kills it on Cancel. So a worker marks only what can take both down at
    once, and a parent that lives must `forgive` it.
    """
    if child.SERVE_FLAG in sys.argv and deaths > 1:
        yield
        return
    path = Path(f"{own_prefix(folder)}-{uuid.uuid4().hex}.json")
    with contextlib.ExitStack() as held:
        held.callback(_remove, path)
        with contextlib.suppress(OSError):  # A read-only folder costs the marker, not the launch.
            held.enter_context(state.locked(path.with_suffix(".lock"), timeout=0))
            held.enter_context(orderly_end.noted_in(path.with_suffix(".ended")))
            held.callback(_unlink, path)  # while the lock is still held
            document = {"version": state.FORMAT_VERSION, "note": note, "deaths": deaths}
            state.write_atomically(path, json.dumps(document))
            with path.open("ab") as file:  # Its new name must outlast a reset too.
                os.fsync(file.fileno())
        yield
    discard(folder, [note])


def own_prefix(folder: Path) -> str:
    """How the paths of this process's markers begin."""
    return str(folder / _PROCESS)


def forgive(prefix: str) -> None:
    """Remove the markers of a worker that has ended."""
    start = Path(prefix)
    with contextlib.suppress(OSError):
        for path in list(start.parent.glob(f"{start.name}-*")):
            _unlink(path)


def crashes(folder: Path) -> list[dict[str, Any]]:
    """The notes of the launches that took the process down. Changes nothing."""
    deaths = _deaths(folder)
    notes = [death.note for death in deaths]
    return [death.note for death in deaths if death.note is not None and notes.count(death.note) >= death.needed]


def discard(folder: Path, notes: Sequence[dict[str, Any]] | None = None) -> None:
    """Forget the deaths with these notes, or all. Those that do not count go too."""
    for death in _deaths(folder):
        if notes is None or death.note is None or death.note in notes:
            _remove(death.path)


def _deaths(folder: Path) -> list[Death]:
    deaths = []
    with contextlib.suppress(OSError):
        for path in folder.glob("*.json"):
            with contextlib.suppress(OSError), contextlib.ExitStack() as held:
                if (lock := path.with_suffix(".lock")).exists():
                    held.enter_context(state.locked(lock, timeout=0))  # A live owner makes this time out.
                deaths.append(_read(path))
    return deaths


def _read(path: Path) -> Death:
    process = path.stem.partition("-")[0]  # Of several launches at once, only the last one notes the end.
    if any(note.stat().st_size for note in path.parent.glob(f"{process}-*.ended")):
        return Death(path, None)
    try:
        document = json.loads(path.read_bytes())
        return Death(path, {**document["note"]}, int(document.get("deaths", 1)))  # 0.1.0 wrote no "deaths".
    except state.DAMAGE:
        return Death(path, None)


def _remove(path: Path) -> None:
    for suffix in (".json", ".ended", ".lock"):
        _unlink(path.with_suffix(suffix))


def _unlink(path: Path) -> None:
    with contextlib.suppress(OSError):
        path.unlink()
