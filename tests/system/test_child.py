"""A hang or a crash in a worker costs one call."""

import os
import threading

import pytest

from attention_pack.system.child import ChildError, Worker

# Python imports this at start-up, which lets the child find these functions among the pack's.
SITE = """
import os, sys, time, types
print("a start-up hook prints")
module = sys.modules["attention_pack.planted"] = types.ModuleType("planted")
module.echo = lambda **arguments: (print('{"noise": 1}'), os.write(1, b"more noise\\n"), arguments)[-1]
module.pid = os.getpid
module.variable = lambda name: os.environ.get(name)
module.fail = lambda: 1 / 0
module.hang = lambda: time.sleep(600)
module.die = lambda: (os.write(2, b"last words"), os._exit(7))
"""


@pytest.fixture
def worker(tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text(SITE)
    monkeypatch.setenv("REMOVED", "1")
    with Worker({"PYTHONPATH": str(tmp_path), "ADDED": "2", "REMOVED": None}) as worker:
        yield worker


def test_arguments_and_results_travel_whatever_the_child_prints(worker):
    sent = {"text": "zoë\n设置", "timeout": [1.5, None]}
    assert worker.call("planted:echo", 60, **sent) == sent
    assert [worker.call("planted:variable", 60, name=name) for name in ("ADDED", "REMOVED")] == ["2", None]


def test_an_error_keeps_the_process(worker):
    pid = worker.call("planted:pid", 60)
    with pytest.raises(ChildError, match="ZeroDivisionError") as raised:
        worker.call("planted:fail", 60)
    assert raised.value.kind == "raised"
    assert worker.call("planted:pid", 60) == pid != os.getpid()


@pytest.mark.parametrize(("function", "seconds", "kind"), [("die", 60, "crashed"), ("hang", 0.2, "timed out")])
def test_a_crash_or_a_hang_costs_one_call(function, seconds, kind, worker):
    pid = worker.call("planted:pid", 60)
    with pytest.raises(ChildError) as raised:
        worker.call(f"planted:{function}", seconds)
    assert raised.value.kind == kind
    assert ("last words" in raised.value.output) == (function == "die")
    assert worker.call("planted:pid", 60) != pid


def test_another_thread_can_interrupt(worker):
    worker.call("planted:pid", 60)
    threading.Timer(0.1, worker.interrupt).start()
    with pytest.raises(ChildError) as raised:
        worker.call("planted:hang", 60)
    assert raised.value.kind == "crashed"
