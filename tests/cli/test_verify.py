import json
import re

import pytest
import torch
import triton

from attention_pack.cli import main
from attention_pack.kernels.configs import config, config_file
from attention_pack.kernels.configs.tile import Tile
from sandbox.locations import ROOT

SAMPLE = ROOT / "tests" / "kernels" / "samples" / "config_v1.toml"


@pytest.mark.slow
def test_a_shipped_config_is_compiled_with_no_gpu(capsys):
    assert main(["verify", "--arch", "GFX1100", "--kernel", "fa2", "sage_fp8", "--head-size", "64", "--quick"]) == 0
    out, err = capsys.readouterr()
    assert re.search(r"fa2 +64 +128x32, 8 warps.* \* +5 +\d+ of 64 +\d+ +0 +\d+ +v_wmma_f32_16x16x16_bf16 v_wmma", out)
    assert "sage_fp8 is unsupported: RDNA3 has no FP8" in out
    assert out.endswith("7 calls compiled and none run: no faults.\n")
    assert "7/7" in err


@pytest.mark.slow
def test_a_fault_in_a_users_config_fails_the_command(tmp_path, capsys):
    path = tmp_path / "my card.toml"
    rows = {**config_file.load("rdna4").kernels, "fa2": (config.Row(256, (Tile(256, 16, 16, 1),)),)}
    path.write_text(config_file.dumps(config.Config("rdna4", "A guess", rows)), "utf-16")
    assert main(["verify", "--config", str(path), "--kernel", "fa2", "--quick", "--json"]) == 1
    report = json.loads(capsys.readouterr().out)
    (target,) = report["targets"]
    (call,) = target["calls"]
    assert (report["version"], report["faults"], target["arch"]) == (1, 1, "gfx1201")
    assert call["kernels"][-1]["shared_memory"] > target["shared_memory_limit"]


@pytest.mark.slow
def test_a_triton_without_rdna2_says_what_to_use(monkeypatch, capsys):
    monkeypatch.setattr(triton, "__version__", "3.9.0")
    assert main(["verify", "--arch", "rdna2"]) == 1
    assert "private-triton`" in capsys.readouterr().out


@pytest.mark.parametrize(("arch", "code", "says"), [("gfx1109", 1, "Check the name"), ("gfx906", 0, "no faults")])
@pytest.mark.slow
def test_a_target_of_no_family_is_tried_once(capsys, arch, code, says):
    assert main(["verify", "--arch", arch, "--kernel", "fa2", "--head-size", "32", "--quick"]) == code
    out = capsys.readouterr().out
    assert says in out
    assert "FAULT" not in out


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "There is no GPU here"),
        (["--arch", "7900xtx"], "'7900xtx' is not a GPU target"),
        (["--arch", "gfx1100", "--jobs", "0"], "--jobs must be from 1"),
        (["--arch", "gfx1100", "--head-size", "2048"], "--head-size must be from 1 to 1024"),
        (["--config", "missing.toml"], "missing.toml does not exist"),
        (["--config", str(SAMPLE), "--arch", "sm89"], "the file is for rdna3, but sm89 is ada"),
    ],
)
def test_bad_input_is_refused_before_any_compile(monkeypatch, capsys, words, message):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    assert main(["verify", *words]) == 2
    assert message in capsys.readouterr().err
