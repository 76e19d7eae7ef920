import json
import os
import signal
import subprocess
import sys

import pytest

from attention_pack.cli import main
from attention_pack.cli.progress import ProgressLine
from sandbox.locations import ROOT
from support.planted_faults import plant_fixture  # noqa: F401


def test_with_nothing_installed_and_no_variable_set_it_runs_the_kernels_and_says_there_is_no_gpu(tmp_path):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, ROOT, "bench", "--json", "--device", "cpu", "--seconds", "0.01"]
    command += ["--shapes", "sdxl-cross", "--backends", "fa2_triton"]
    done = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path, env=environment, check=True)
    report = json.loads(done.stdout)
    assert "No NVIDIA or AMD GPU" in report["notes"][0]
    assert {row["backend"]: row["status"] for row in report["cases"][0]["rows"]} == {"sdpa": "ok", "fa2_triton": "ok"}


def test_a_wrong_output_is_shown_as_wrong_and_fails_the_command(plant, capsys):
    plant({"fa2_triton": "zeros"})
    assert main(["bench", "--device", "cpu", "--shapes", "flux", "--backends", "fa2_triton", "--seconds", "0.01"]) == 1
    row = next(line for line in capsys.readouterr().out.splitlines() if "fa2_triton" in line)
    assert row.startswith("-  fa2_triton")
    assert "WRONG: it returned zeros" in row


@pytest.mark.slow
def test_an_interrupted_run_prints_the_shapes_that_it_finished(capsys, monkeypatch):
    monkeypatch.setattr(
        ProgressLine, "__call__", lambda _, __, doing: "flux" in doing and signal.raise_signal(signal.SIGTERM)
    )
    assert main(["bench", "--json", "--device", "cpu", "--backends", "sdpa", "--seconds", "0.01"]) == 130
    report = json.loads(capsys.readouterr().out)
    assert [case["name"] for case in report["cases"]] == ["sd15", "sdxl"]
    assert report["notes"][-1] == "Interrupted after 2 of 3 shapes."


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (["--shapes", "flx"], "is not a shape"),
        (["--shapes", ""], "No shape was given"),
        (["--backends", "sage"], "no backend 'sage'"),
        (["--capture", __file__], "not a safetensors file"),
        (["--device", "cuda:99"], "no device 'cuda:99'"),
        (["--json", "--markdown"], "either"),
    ],
)
def test_bad_input_gets_one_line(words, said, capsys):
    assert main(["bench", *words]) == 2
    printed = capsys.readouterr()
    assert said in printed.err
    assert printed.out == ""
