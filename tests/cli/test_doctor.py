"""The doctor as a user types it."""

import json
import os
import subprocess
import sys

import pytest
import yaml

from attention_pack.attention_backends.names import ADAPTER_NAMES
from attention_pack.cli import main
from attention_pack.tools.doctor.faults import FAULTS
from sandbox.locations import ROOT
from support.machines import lay_out


def doctor(*arguments, **variables):
    command = [sys.executable, str(ROOT), "doctor", *arguments]
    done = subprocess.run(
        command,
        capture_output=True,
        env={**os.environ, **variables},
        encoding="ascii" if "--json" in arguments else "utf-8",
    )
    assert "Traceback" not in done.stderr
    return done.returncode, done.stdout


def statuses(report):
    return {row["name"]: row["status"] for row in report["backends"]}


@pytest.mark.slow
def test_every_backend_is_tried_and_nothing_is_stored(pack_home):
    code, output = doctor("--json", "--time-limit", "900", CUDA_VISIBLE_DEVICES="-1", TRITON_INTERPRET="1")
    report = json.loads(output)
    assert list(statuses(report)) == list(ADAPTER_NAMES)
    assert [statuses(report)[name] for name in ("fa2_triton", "sage_triton", "sdpa", "flash_ck")] == ["works"] * 3 + [
        "unavailable"
    ]
    assert code == bool(report["faults"])
    assert [path for path in pack_home.rglob("*") if path.is_file()] == []


def test_it_works_where_torch_does_not_import_and_hides_the_user(tmp_path):
    home = tmp_path / "Zoë Q"
    site = lay_out(home / "site", {"torch/__init__.py": "raise ImportError(f'{__file__}: undefined symbol: x')"})
    code, text = doctor(PYTHONPATH=str(site), HOME=str(home), USERPROFILE=str(home), PYTHONIOENCODING="ascii")
    assert code == 1
    assert "[torch-broken]" in text
    assert os.path.join("~", "site", "torch", "__init__.py: undefined symbol") in text
    assert "--force-reinstall" in text
    assert "Zo" not in text


def test_a_log_exits_1_with_a_known_failure_and_0_without(tmp_path, capsys):
    log = tmp_path / "my log é.txt"
    log.write_text("got prompt\r\n", encoding="utf-16")
    assert main(["doctor", "--log", str(log)]) == 0
    assert "No known failure" in capsys.readouterr().out
    log.write_text("got prompt\nC:\\Users\\ann\\a.py: AMD GPU is still experimental\n", encoding="utf-16")
    assert main(["doctor", "--log", str(log), "--shell", "powershell", "--json"]) == 1
    (finding,) = json.loads(capsys.readouterr().out)["findings"]
    assert finding["evidence"] == "line 2: C:\\Users\\<user>\\a.py: AMD GPU is still experimental"
    assert finding["commands"] == ["$env:TORCH_ROCM_AOTRITON_ENABLE_EXPERIMENTAL = '1'"]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--log", "no such.log"], "does not exist"),
        (["--log", ""], "needs the name of a file"),
        (["--time-limit", "0"], "above 0"),
        (["--time-limit", "nan"], "above 0"),
    ],
)
def test_bad_arguments_exit_2_with_the_cause(capsys, arguments, cause):
    assert main(["doctor", *arguments]) == 2
    assert cause in capsys.readouterr().err


def test_the_issue_template_requires_the_report():
    template = yaml.safe_load((ROOT / ".github/ISSUE_TEMPLATE/problem.yml").read_text(encoding="utf-8"))
    (field,) = (field for field in template["body"] if field.get("id") == "doctor")
    assert field["validations"]["required"]
    assert field["attributes"]["render"] == "text"


@pytest.mark.gpu
def test_on_a_gpu_our_kernels_work():
    report = json.loads(doctor("--json")[1])
    print(report["text"])
    assert {statuses(report)[name] for name in ("fa2_triton", "sage_triton", "sdpa")} == {"works"}
    assert "none" not in (report["facts"]["GPU"], report["facts"]["Driver"])
    assert not {"triton-broken", "no-kernels-for-gpu"} & {finding["id"] for finding in report["findings"]}


def test_the_manual_lists_every_fault():
    manual = (ROOT / "docs/doctor.md").read_text(encoding="utf-8")
    assert [fault.id for fault in FAULTS if f"`{fault.id}`" not in manual] == []
