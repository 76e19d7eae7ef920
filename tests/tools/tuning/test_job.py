import time

import pytest
import torch

from attention_pack.tools.tuning import job as tuning_job
from attention_pack.tools.tuning.journal import Journal

pytestmark = pytest.mark.slow

CPU = torch.device("cpu")


def status_once(condition):
    deadline = time.monotonic() + 600
    while not condition(status := tuning_job.status()) and status["state"] == "running":
        assert time.monotonic() < deadline
        time.sleep(0.1)
    return status


def test_one_job_runs_at_a_time_and_can_be_stopped():
    assert tuning_job.start(CPU)
    try:
        assert not tuning_job.start(CPU)
        running = status_once(lambda status: status["tried"])
    finally:
        tuning_job.cancel("A workflow got the GPU.")
        tuning_job.cancel("So did another.")
    assert (running["state"], running["budget"]) == ("running", 120)
    assert 0 < running["fraction"] < 1
    ended = status_once(lambda _: False)
    assert ended["state"] == "cancelled"
    assert ended["message"].startswith("A workflow got the GPU. Tried")
    assert Journal(CPU).is_unfinished()


def test_a_job_that_cannot_keep_its_results_says_why(tmp_path, monkeypatch):
    (tmp_path / "a file").touch()
    monkeypatch.setenv("ATTENTION_PACK_HOME", str(tmp_path / "a file"))
    tuning_job.start(CPU)
    status = status_once(lambda _: False)
    assert status["state"] == "failed"
    assert "Point ATTENTION_PACK_HOME at a writable folder" in status["message"]
