import json
from pathlib import Path

import pytest

from attention_pack.system.shell import Shell
from attention_pack.tools.doctor.diagnosis import diagnose
from attention_pack.tools.doctor.privacy import hide_users
from attention_pack.tools.doctor.report import machine_report
from support.machines import GEFORCE_DESKTOP, RADEON_LINUX, RADEON_WINDOWS, changed

BROKEN = changed(
    RADEON_WINDOWS,
    environment={"HIP_PATH": r"D:\Zoë Q\hip"},
    supplied={"CC": r"C:\Users\Zoë Q\clang-cl.exe"},
    trials={"cured_by_empty_cache": "fa2_triton"},
)


def report_of(snapshot):
    return machine_report(snapshot, diagnose(snapshot), "0.1.0")


def test_version_1_keeps_its_fields():
    sample = json.loads(Path(__file__).with_name("report_v1.json").read_text(encoding="utf-8"))
    report = json.loads(json.dumps(report_of(BROKEN)))
    assert report.keys() >= sample.keys()
    assert (report["version"], report["faults"], report["backends"]) == (1, 2, sample["backends"])
    assert report["facts"].items() >= sample["facts"].items()
    for finding, old in zip(report["findings"], sample["findings"], strict=True):
        assert finding.keys() >= old.keys()
        assert (finding["id"], finding["commands"]) == (old["id"], old["commands"])


def test_the_text_holds_every_fact_backend_and_command():
    report = report_of(BROKEN)
    assert {"GPU", "Driver", "torch", "Triton", "ROCm SDK", "Compiler", "Set by the pack"} <= report["facts"].keys()
    commands = [command for finding in report["findings"] for command in finding["commands"]]
    for text in [*report["facts"].values(), *(row["name"] for row in report["backends"]), *commands]:
        assert text in report["text"]
    assert report["text"].endswith("2 faults found.")


def test_notes_are_not_faults():
    report = report_of(changed(RADEON_WINDOWS, trials={"distributed": False}))
    assert (report["faults"], len(report["findings"])) == (0, 1)


@pytest.mark.parametrize(
    "snapshot", [BROKEN, changed(GEFORCE_DESKTOP, triton=False), changed(RADEON_LINUX, torch=None)]
)
def test_no_part_of_a_report_names_the_user(snapshot):
    report = report_of(snapshot)
    assert report["findings"]
    assert "zo" not in json.dumps(report).lower()


@pytest.mark.parametrize(
    ("text", "hidden"),
    [
        (r"C:\Users\amd\x.py", r"~\x.py"),
        (r"'c:\\users\\AMD\\.triton'", r"'~\\.triton'"),
        ("C:/Users/amd/x", "~/x"),
        (r"C:\Users\amdahl\x", r"C:\Users\<user>\x"),
        (r"C:\Users\Ann O'Neil\AppData", r"C:\Users\<user>\AppData"),
        ("C:/Users/ANNONE~1/AppData", "C:/Users/<user>/AppData"),
        (r"in C:\Users\张三 there is none", r"in C:\Users\<user> there is none"),
        (r"Temp\torchinductor_ann\x", r"Temp\torchinductor_<user>\x"),
        (
            "/mnt/c/Users/ann/x and /home/bob/y and /run/media/eve/z",
            "/mnt/c/Users/<user>/x and /home/<user>/y and /run/media/<user>/z",
        ),
        (r"D:\amd\ComfyUI", r"D:\<user>\ComfyUI"),
        (
            "an AMD card, https://repo.amd.com/rocm, /amdhip64.dll",
            "an AMD card, https://repo.amd.com/rocm, /amdhip64.dll",
        ),
    ],
)
def test_user_names_are_hidden_and_nothing_else(text, hidden):
    assert hide_users(text, Shell("cmd", True, r"C:\Users\amd", "amd")) == hidden
