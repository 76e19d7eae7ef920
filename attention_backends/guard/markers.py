"""A file that outlives a first launch only if that launch takes the process down.

Its owner holds a lock beside it. The system frees the lock when the process dies, so a marker whose lock can be
taken is a crash, however process ids are reused.
"""

from __future__ import annotations

import contextlib
import json
import sys
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ...system import child, state

FOLDER = "launching"


@contextlib.contextmanager
def marking(folder: Path, note: dict[str, Any]) -> Iterator[None]:
    path = folder / FOLDER / f"{uuid.uuid4().hex}.json"
    with contextlib.ExitStack() as held:
        # A worker is killed on Cancel and on a time limit, and its parent sees its crashes anyway.
        if child.SERVE_FLAG not in sys.argv:
            with contextlib.suppress(OSError):  # A read-only folder costs the marker, not the launch.
                held.enter_context(_owning(path))
                state.write_atomically(path, json.dumps({"version": state.FORMAT_VERSION, "note": note}))
        yield


def left_by_the_dead(folder: Path) -> Iterator[Any]:
    """The notes of processes that died in a launch. Each marker is removed once its note has been dealt with."""
    try:
        paths = list((folder / FOLDER).glob("*.json"))
    except OSError:
        return
    for path in paths:
        with contextlib.suppress(OSError, *state.DAMAGE), _owning(path):  # A live owner makes this time out.
            yield json.loads(path.read_bytes())["note"]


@contextlib.contextmanager
def _owning(path: Path) -> Iterator[None]:
    lock = path.with_suffix(".lock")
    with contextlib.ExitStack() as last, state.locked(lock, timeout=0):
        last.callback(_remove, lock)  # once it is released
        try:
            yield
        finally:
            _remove(path)


def _remove(path: Path) -> None:
    with contextlib.suppress(OSError):
        path.unlink()
