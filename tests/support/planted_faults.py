"""Makes real backends misbehave in the child processes of the benchmark and the tuner."""

import json
import os
from collections import namedtuple
from pathlib import Path

import pytest

Launch = namedtuple("Launch", "backend tile strides pid")


@pytest.fixture(name="plant")
def plant_fixture(monkeypatch, tmp_path):
    """Plants faults in the child processes to come. Returns a function that lists the calls they have made."""
    log = tmp_path / "launches.jsonl"
    folders = [str(Path(__file__).with_name("planted")), os.environ.get("PYTHONPATH")]
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(filter(None, folders)))
    monkeypatch.setenv("PLANTED_LOG", str(log))

    def plant(faults):
        monkeypatch.setenv("PLANTED_FAULTS", json.dumps(faults))
        log.write_text("")
        return lambda: [Launch(*json.loads(line)) for line in log.read_text().split("\n")[:-1]]

    return plant
