import json
import signal

import pytest
import torch

from attention_pack.attention_backends import status
from attention_pack.attention_backends.call import Call
from attention_pack.attention_backends.guard import incidents
from attention_pack.attention_backends.guard.incident import WRONG, Incident
from attention_pack.attention_backends.registry import BACKENDS
from attention_pack.attention_backends.state import tuned_tiles
from attention_pack.cli import main
from attention_pack.cli.progress import ProgressLine
from attention_pack.kernels.configs import config_file
from attention_pack.kernels.configs.tile import Tile
from attention_pack.tools.harness import captures
from support.full_disk import files_in, full_disk

CPU = torch.device("cpu")


def tune(capsys, *words):
    code = main(["tune", "--json", "--device", "cpu", *map(str, words)])
    return code, json.loads(capsys.readouterr().out)


@pytest.mark.slow
def test_tune_on_a_capture_then_export_reset_and_import(tmp_path, capsys):
    query, key, value = torch.randn(3, 1, 1, 16, 32, generator=torch.Generator().manual_seed(0)).half()
    captures.write(tmp_path / "mine.safetensors", Call(query, key, value), "", 2**20)

    code, report = tune(capsys, "--capture", tmp_path, "--backends", "fa2_triton", "--budget", 600)
    assert (code, report["version"], report["state"]) == (0, 1, "done")
    assert [(winner["shape"], winner["backend"]) for winner in report["tiles"]] == [("mine", "fa2_triton")]
    (tile,) = tuned_tiles.ladder(CPU, "fa2", 32, 16)

    tune(capsys, "--export", tmp_path / "card.toml")
    tune(capsys, "--reset")
    assert tuned_tiles.ladder(CPU, "fa2", 32, 16) == ()
    tune(capsys, "--import", tmp_path / "card.toml")
    assert tuned_tiles.ladder(CPU, "fa2", 32, 16)[0] == tile


@pytest.mark.slow
def test_ctrl_c_ends_it_with_a_report(capsys, monkeypatch):
    monkeypatch.setattr(ProgressLine, "__call__", lambda *_: signal.raise_signal(signal.SIGINT))
    earlier = signal.getsignal(signal.SIGINT)  # A background job ignores it.
    code, report = tune(capsys)
    assert (code, report["state"]) == (130, "cancelled")
    assert signal.getsignal(signal.SIGINT) is earlier


def test_restore_brings_back_one_backend_or_all(capsys):
    for name in ("fa2_triton", "sage_triton", "sage_triton_fp8"):
        incidents.record(CPU, Incident(name, WRONG, "returned zeros", BACKENDS[name].build()))
    assert tune(capsys, "--restore", "sage_triton") == (0, {"restored": 1})
    assert tune(capsys, "--restore") == (0, {"restored": 2})
    assert incidents.standing(CPU) == []


@pytest.mark.parametrize("verb", ["--import", "--export", "--reset", "--restore"])
@pytest.mark.slow
def test_on_a_full_disk_a_command_fails_loses_nothing_and_can_be_retried(verb, pack_home, capsys):
    shipped = config_file.CONFIG_FOLDER / "unknown.toml"
    tune(capsys, "--import", shipped)
    tuned_tiles.save(CPU, "fa2", 64, Tile(16, 16, 1, 1))
    incidents.record(CPU, Incident("sdpa", WRONG, "returned zeros"))
    words = [verb, *{"--import": [str(shipped)], "--export": [str(pack_home / "card.toml")]}.get(verb, [])]
    before = files_in(pack_home)
    with full_disk():
        assert main(["tune", "--device", "cpu", *words]) == 2
    assert "No space left on device" in capsys.readouterr().err
    assert files_in(pack_home) == before
    status.forget()
    assert tune(capsys, *words)[0] == 0
    assert files_in(pack_home) != before


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (["--backends", "sdpa"], "no tiles to search"),
        (["--restore", "x"], "no backend"),
        (["--budget", "-1"], "budget"),
    ],
)
def test_bad_input_gets_one_line(words, said, capsys):
    assert main(["tune", *words]) == 2
    assert said in capsys.readouterr().err
