import json
from pathlib import Path

import pytest

from attention_pack.tools.doctor.diagnosis import diagnose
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
