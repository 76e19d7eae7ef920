"""Stored state survives other processes, kills, damage and folders that cannot be written."""

import json
import os
import subprocess
import sys

import pytest

from attention_pack.system import state
from attention_pack.system.errors import UserError
from attention_pack.system.state import Store
from sandbox.locations import ROOT
from support.full_disk import files_in, full_disk

PRELUDE = f"""
import os, pathlib, runpy, sys
runpy.run_path({str(ROOT / "__main__.py")!r})["load_package"]()
from attention_pack.system.errors import UserError
from attention_pack.system.state import Store
store = Store(pathlib.Path(sys.argv[1]), int)
"""


@pytest.fixture
def path(tmp_path):
    return tmp_path / "zoë's 设置" / "numbers.json"


def start(script, *arguments, **options):
    return subprocess.Popen([sys.executable, "-c", PRELUDE + script, *map(str, arguments)], **options)


def test_changes_show_in_another_reader(path):
    writer, reader = Store(path, int), Store(path, int)
    assert reader.entries() == {}
    writer.put("a", 1)
    assert reader.entries() == {"a": 1}
    assert (reader.put_first("a", 2), reader.put_first("b", 3)) == (1, 3)
    writer.remove(["a", "missing"])
    assert reader.entries() == {"b": 3}
    assert json.loads(path.read_bytes())["version"] == 1


def test_two_processes_at_once_lose_nothing(path):
    script = "print(flush=True); sys.stdin.read()\nfor n in range(60): store.put(f'{sys.argv[2]}{n}', n)"
    writers = [start(script, path, name, stdin=-1, stdout=-1) for name in "ab"]
    for writer in writers:
        writer.stdout.readline()
    for writer in writers:
        writer.stdin.close()
    assert [writer.wait() for writer in writers] == [0, 0]
    assert len(Store(path, int).entries()) == 120


@pytest.mark.parametrize("moment", ["fsync", "replace"])
def test_a_kill_in_mid_write_keeps_the_old_file_and_frees_the_lock(moment, path, caplog):
    Store(path, int).put("old", 1)
    assert start(f"os.{moment} = lambda *_: os._exit(9)\nstore.put('new', 2)", path).wait() == 9
    Store(path, int).put("later", 3)
    assert Store(path, int).entries() == {"old": 1, "later": 3}
    assert not caplog.records


@pytest.mark.parametrize(
    "damage",
    [
        b"",
        b'{"version": 1, "entr',
        b"\0" * 100,
        b"[]",
        b'{"version": "1", "entries": {}}',
        b'{"version": 1, "entries": []}',
        b'{"version": 1, "entries": {"a": "many"}}',
        b'{"version": 1, "entries": {"a": NaN}}',
        b'{"version": 1, "entries": {"a": 1e999}}',
        pytest.param(b"[" * 100_000, id="deep"),
        pytest.param(b" " * (state.MAX_FILE_BYTES + 1), id="huge"),
    ],
)
def test_a_damaged_file_is_kept_aside_with_a_message(damage, path, caplog):
    path.parent.mkdir()
    path.write_bytes(damage)
    store = Store(path, int)
    assert store.entries() == {}
    store.put("a", 1)
    [kept] = path.parent.glob("*.damaged-*")
    assert kept.read_bytes() == damage
    [record] = caplog.records
    assert kept.name in record.getMessage()
    assert Store(path, int).entries() == {"a": 1}


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_by_an_editor_reads(encoding, path):
    Store(path, int).put("a", 1)
    path.write_text(path.read_text(), encoding, newline="\r\n")
    assert Store(path, int).entries() == {"a": 1}


def test_a_newer_version_is_left_alone(path, caplog):
    path.parent.mkdir()
    path.write_text(newer := '{"version": 2, "rows": []}')
    store = Store(path, int)
    store.put("a", 1)
    assert (store.entries(), path.read_text()) == ({"a": 1}, newer)
    assert "newer version" in caplog.text


def test_where_nothing_can_be_written_changes_last_in_memory(path, monkeypatch, caplog):
    def refuse(*_):
        raise OSError(30, "Read-only file system")

    Store(path, int).put("stored", 1)
    store = Store(path, int)
    with monkeypatch.context() as patch:
        patch.setattr(state, "write_atomically", refuse)
        assert [store.put_first("a", 2), store.put_first("a", 3)] == [2, 2]
        store.remove(["stored"])
    assert store.entries() == {"a": 2}
    [record] = caplog.records
    assert "Read-only file system" in record.getMessage()
    store.put("b", 4)
    assert Store(path, int).entries() == {"a": 2, "b": 4}


def test_a_replace_that_windows_refuses_for_a_moment_is_retried(path, monkeypatch):
    replace, refusals = os.replace, [PermissionError(), PermissionError()]

    def busy(*paths):
        if refusals:
            raise refusals.pop()
        replace(*paths)

    monkeypatch.setattr(os, "replace", busy)
    Store(path, int).put("a", 1)
    assert Store(path, int).entries() == {"a": 1}


def test_a_full_disk_leaves_no_partial_file_and_can_be_asked_about(path):
    store = Store(path, int)
    store.put("a", 1)
    before = files_in(path.parent)
    with full_disk():
        store.put("b", 2)
    assert files_in(path.parent) == before
    with pytest.raises(UserError, match="No space left"):
        store.require_saved()
    store.put("c", 3)
    store.require_saved()
    assert Store(path, int).entries() == {"a": 1, "b": 2, "c": 3}


@pytest.mark.parametrize("error", [PermissionError, OSError])
def test_a_failed_read_hides_nothing_for_longer_than_it_lasts(error, path, monkeypatch):
    def refuse(*_, **__):
        raise error(13, "The process cannot access the file")

    Store(path, int).put("a", 1)
    early, late = Store(path, int), Store(path, int)
    assert early.entries() == {"a": 1}
    Store(path, int).put("b", 2)
    monkeypatch.setattr(state, "REPLACE_TRIES", 2)
    with monkeypatch.context() as patch:
        patch.setattr(type(path), "open", refuse)
        assert (early.entries(), late.entries()) == ({"a": 1}, {})
        late.put("c", 3)
        with pytest.raises(UserError, match="cannot be read"):
            late.require_saved()
    assert (early.entries(), late.entries()) == ({"a": 1, "b": 2}, {"a": 1, "b": 2, "c": 3})


@pytest.mark.parametrize("number", ["1e999", "-1e999"])
def test_a_number_past_float_does_not_stop_the_next_write(number, path):
    path.parent.mkdir()
    path.write_text(f'{{"version": 1, "entries": {{"a": {number}}}}}')
    Store(path, float).put("b", 1.5)
    assert Store(path, float).entries() == {"b": 1.5}
    assert len(list(path.parent.glob("*.damaged-*"))) == 1


def test_the_oldest_entries_go_past_the_limit(path, monkeypatch):
    monkeypatch.setattr(state, "MAX_ENTRIES", 2)
    for number in range(3):
        Store(path, int).put(str(number), number)
    assert Store(path, int).entries() == {"1": 1, "2": 2}


def test_an_entry_that_json_cannot_hold_spoils_nothing(path):
    store = Store(path, float)
    with pytest.raises(ValueError, match="JSON"):
        store.put("bad", float("nan"))
    store.put("good", 1.0)
    assert Store(path, float).entries() == {"good": 1.0}


def test_the_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("ATTENTION_PACK_HOME", f'"{tmp_path / "my state"}" ')
    assert state.home() == tmp_path / "my state"
    monkeypatch.setenv("ATTENTION_PACK_HOME", "")
    monkeypatch.setenv("LOCALAPPDATA", str(tmp_path / "win32"))
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "linux"))
    for platform in ("win32", "linux"):
        monkeypatch.setattr(sys, "platform", platform)
        assert state.home() == tmp_path / platform / "attention-pack"
