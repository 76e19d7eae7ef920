"""What the pack keeps between runs: small JSON files in one per-user folder."""

from __future__ import annotations

import contextlib
import json
import logging
import math
import os
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, Generic, TypeVar

from .errors import UserError

logger = logging.getLogger(__name__)

HOME_VARIABLE = "ATTENTION_PACK_HOME"
FORMAT_VERSION = 1
MAX_ENTRIES = 4096  # Past this the oldest go.
MAX_FILE_BYTES = 16 << 20
LOCK_SECONDS = 10.0
REPLACE_TRIES = 20
DAMAGE = (ValueError, TypeError, KeyError, AttributeError, RecursionError, OverflowError, UserError)

Entry = TypeVar("Entry")


def home() -> Path:
    # `set NAME="C:\some folder"` in a batch file keeps the quotes.
    if chosen := os.environ.get(HOME_VARIABLE, "").strip().strip('"'):
        return Path(os.path.expanduser(chosen)).absolute()
    if sys.platform == "win32":
        base = os.environ.get("LOCALAPPDATA") or os.path.expanduser("~/AppData/Local")
    else:
        base = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
    return Path(base, "attention-pack").absolute()


def write_atomically(path: Path, text: str) -> None:
    """Readers see the old file or the new one, whenever the writer dies. One writer per path at a time."""
    partial = path.with_name(f"{path.name}.partial")
    try:
        with partial.open("w", encoding="utf-8", newline="\n") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        _patiently(lambda: os.replace(partial, path))
    except BaseException:
        with contextlib.suppress(OSError):
            partial.unlink()
        raise


def _patiently(act: Callable[[], Entry]) -> Entry:
    """Windows refuses for a moment while another process or a virus scanner has the file open."""
    for _ in range(REPLACE_TRIES - 1):
        with contextlib.suppress(PermissionError):
            return act()
        time.sleep(0.02)
    return act()


@contextlib.contextmanager
def locked(path: Path, timeout: float) -> Iterator[None]:
    """Hold a lock that the system frees if this process dies. Raises TimeoutError if it is held, or else OSError."""
    from filelock import FileLock  # comes with torch

    path.parent.mkdir(parents=True, exist_ok=True)
    lock = FileLock(path, timeout=timeout)
    try:
        lock.acquire()
    except NotImplementedError:
        raise OSError("its file system has no locks") from None
    try:
        yield
    finally:
        lock.release()


class Store(Generic[Entry]):
    """One file of named entries, shared between processes. Where it cannot be written, changes last in memory.

    `parse` turns an entry's JSON into its value, and raises if it is malformed. `about` is written for people.
    """

    def __init__(self, path: Path, parse: Callable[[Any], Entry], about: Mapping[str, Any] | None = None) -> None:
        self.path = path
        self._parse = parse
        self._about = dict(about or {})
        self._mutex = threading.RLock()
        self._stamp: tuple[int, ...] | None = None
        self._stored: dict[str, Any] = {}
        self._unsaved: dict[str, Any] = {}  # None marks a removal
        self._entries: dict[str, Entry] = {}
        self._hands_off = ""  # why the file, which is there, is not ours to replace
        self._unreadable = False
        self._write_error = ""
        self._locked = False
        self._warned = False

    def entries(self) -> Mapping[str, Entry]:
        """The same object for as long as nothing has changed, here or in another process."""
        with self._mutex:
            if self._unreadable or self._stamp_now() != self._stamp:
                self._load()
            return self._entries

    @property
    def is_saved(self) -> bool:
        return not self._unsaved and not self._hands_off

    def require_saved(self) -> None:
        """For a command that is about to report success. Raises UserError if a change would end with the process."""
        if not self.is_saved:
            raise UserError(
                f"The change could not be stored in {self.path}: {self._hands_off or self._write_error}. "
                f"Mend that, or point {HOME_VARIABLE} at a folder that can be written, and try again."
            )

    def put(self, key: str, entry: Any) -> None:
        self._validate(entry)
        self._change(lambda _: {key: entry})

    def put_first(self, key: str, entry: Any) -> Entry:
        """Store the entry unless another process got there first, and return the one that stands."""
        self._validate(entry)
        with self._mutex:
            self._change(lambda entries: {} if key in entries else {key: entry})
            return self._entries[key]

    def remove(self, keys: Iterable[str]) -> None:
        if removals := dict.fromkeys(keys):
            self._change(lambda _: removals)

    def _validate(self, entry: Any) -> None:
        self._parse(json.loads(json.dumps(entry, allow_nan=False)))

    def _change(self, changes: Callable[[Mapping[str, Entry]], dict[str, Any]]) -> None:
        with self._mutex, contextlib.ExitStack() as held:
            obstacle = None
            try:
                held.enter_context(self._file_lock())
            except OSError as error:
                obstacle = error
            self._load()
            self._unsaved.update(changes(self._entries))
            try:
                if obstacle:
                    raise obstacle
                if not self._hands_off:
                    self._save()
            except OSError as error:
                self._write_error = str(error.strerror or error)
                self._warn(
                    f"cannot write {self.path} ({error.strerror or error}), so what it learns lasts until it restarts. "
                    f"Point {HOME_VARIABLE} at a folder that can be written."
                )
            self._unsaved = _newest(self._unsaved)
            self._publish()

    @contextlib.contextmanager
    def _file_lock(self) -> Iterator[None]:
        if self._locked:
            yield
            return
        with locked(Path(f"{self.path}.lock"), LOCK_SECONDS):
            self._locked = True
            try:
                yield
            finally:
                self._locked = False

    def _save(self) -> None:
        merged = self._merged()
        document = {"version": FORMAT_VERSION, "about": self._about, "entries": merged}
        write_atomically(self.path, json.dumps(document, indent=1, allow_nan=False) + "\n")
        self._stored, self._unsaved, self._stamp = merged, {}, self._stamp_now()

    def _load(self) -> None:
        last_read, was_unreadable = self._stored, self._unreadable
        self._stamp, self._stored, self._hands_off, self._unreadable = self._stamp_now(), {}, "", False
        try:
            self._stored = self._read() if was_unreadable else _patiently(self._read)
        except (FileNotFoundError, NotADirectoryError):
            pass
        except OSError as error:
            self._stored, self._unreadable = last_read, True
            self._hands_off = f"it cannot be read ({error.strerror or error})"
            self._warn(f"cannot read {self.path} ({error.strerror or error}), and goes on without it until it can.")
        except DAMAGE as damage:
            self._keep_aside(damage)
        self._publish()

    def _read(self) -> dict[str, Any]:
        with self.path.open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
        if len(data) > MAX_FILE_BYTES:
            raise ValueError(f"it is larger than {MAX_FILE_BYTES >> 20} MiB")
        document = json.loads(data, parse_constant=_finite, parse_float=_finite)
        if document["version"] > FORMAT_VERSION:
            self._hands_off = "it was written by a newer version of the pack"
            self._warn(f"{self.path} was written by a newer version of the pack, and is left alone. Update the pack.")
            return {}
        for entry in document["entries"].values():
            self._parse(entry)
        return dict(document["entries"])

    def _keep_aside(self, damage: Exception) -> None:
        kept = self.path.with_name(f"{self.path.name}.damaged-{time.time_ns()}")
        said = f"{self.path} is damaged ({type(damage).__name__}: {str(damage)[:100]})"
        try:
            with self._file_lock():
                if self._stamp_now() != self._stamp:  # Another process has dealt with it.
                    self._load()
                    return
                os.replace(self.path, kept)
        except OSError:
            self._hands_off = "it is damaged, and cannot be moved"
            self._warn(f"{said} and cannot be moved. The pack goes on without it; delete it.")
        else:
            self._stamp = None
            logger.warning("Attention Pack: %s. It is kept as %s, and the pack starts a new one.", said, kept.name)

    def _merged(self) -> dict[str, Any]:
        return _newest({key: entry for key, entry in {**self._stored, **self._unsaved}.items() if entry is not None})

    def _publish(self) -> None:
        entries = {key: self._parse(entry) for key, entry in self._merged().items()}
        if entries != self._entries:
            self._entries = entries

    def _stamp_now(self) -> tuple[int, ...] | None:
        try:
            status = self.path.stat()
        except OSError:
            return None
        return status.st_ino, status.st_mtime_ns, status.st_size

    def _warn(self, message: str) -> None:
        if not self._warned:
            self._warned = True
            logger.warning("Attention Pack: %s", message)


def _newest(entries: dict[str, Any]) -> dict[str, Any]:
    return dict(list(entries.items())[-MAX_ENTRIES:])


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(f"{text} is not a finite number")
    return number
