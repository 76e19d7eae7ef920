"""An orderly end is no crash, though the launch is in a daemon thread, as in ComfyUI."""

import os
import signal
import subprocess
import sys

import pytest

from attention_pack.attention_backends.guard import markers
from sandbox.locations import ROOT

TWO_LAUNCHES_HANG = f"""
import os, pathlib, runpy, signal, sys, threading, time
runpy.run_path({str(ROOT / "__main__.py")!r})["load_package"]()
from attention_pack.attention_backends.guard import markers

def launch(name):
    with markers.marking(pathlib.Path(sys.argv[1]), {{"name": name}}):
        inside.wait()
        time.sleep(600)

signal.signal(signal.SIGINT, signal.default_int_handler)
if os.name == "posix":
    signal.signal(signal.SIGHUP, signal.SIG_DFL)
inside = threading.Barrier(3)
for name in "ab":
    threading.Thread(target=launch, args=(name,), daemon=True).start()
inside.wait()
exec(sys.argv[2])
time.sleep(600)
"""
SIGNALS = ["SIGINT", "SIGTERM", "SIGHUP"] if os.name == "posix" else ["SIGINT"]


def end_twice(folder, statement):
    command = [sys.executable, "-c", TWO_LAUNCHES_HANG, str(folder), statement]
    return [subprocess.run(command, capture_output=True, timeout=120, check=False).returncode for _ in range(2)][-1]


@pytest.mark.parametrize("name", ["exit", *SIGNALS])
def test_an_orderly_end_is_no_crash_and_still_ends_the_process(name, tmp_path):
    code = end_twice(tmp_path, "sys.exit()" if name == "exit" else f"signal.raise_signal(signal.{name})")
    assert os.name != "posix" or code == -getattr(signal, name, 0)
    assert len(list(tmp_path.glob("*.json"))) == 4
    assert markers.crashes(tmp_path) == []
    with markers.marking(tmp_path, {"name": "c"}):
        pass
    assert not list(tmp_path.iterdir())


def test_two_sudden_deaths_are_a_crash(tmp_path):
    assert end_twice(tmp_path, "os._exit(9)") == 9
    assert {note["name"] for note in markers.crashes(tmp_path)} == {"a", "b"}


def test_the_hosts_own_handler_runs_during_a_launch_and_after_it(tmp_path):
    heard = []
    earlier = signal.signal(signal.SIGTERM, lambda *_: heard.append("SIGTERM"))
    try:
        with markers.marking(tmp_path, {}):
            signal.raise_signal(signal.SIGTERM)
        signal.raise_signal(signal.SIGTERM)
    finally:
        signal.signal(signal.SIGTERM, earlier)
    assert heard == ["SIGTERM"] * 2
