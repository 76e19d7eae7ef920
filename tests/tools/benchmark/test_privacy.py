"""Reports get pasted in public, and embedded in saved images."""

import json

from hypothesis import given, settings
from hypothesis import strategies as st

from attention_pack.attention_backends.outside import describe_error
from attention_pack.tools.benchmark import tables
from attention_pack.tools.benchmark.report import Case, Report
from attention_pack.tools.harness.row import FAILED, Row
from attention_pack.tools.tuning.report import TuningReport

SECRETS = [r"C:\Users\Qzxvjkwq\venv\x.py", "/home/qzxvjkwq/venv/x.so", "https://me:qzxvjkwq@example.org/simple"]


@settings(max_examples=150, deadline=None, derandomize=True)
@given(st.sampled_from(SECRETS), st.integers(0, 320), st.integers(0, 320))
def test_no_part_of_a_name_reaches_any_form_of_a_report_wherever_the_cut_falls(secret, before, after):
    text = f"{'.' * before} {secret} {'.' * after}"
    error, rejected = describe_error(ImportError(text)), Row("flash_attn", "full")
    rejected.reject(FAILED, text)
    rows = [Row("sdpa", "full", seconds=1.0, detail=text), rejected]
    report = Report("shapes", {"Packages": text}, [Case(text, text, rows)], {"xformers": error, "flash_ck": text})
    report.notes.append(text)
    tuning = TuningReport(1, machine={"Packages": text}, rejected=[text], faults=[error], notes=[text])
    forms = [report.as_json(), tables.as_text(report), tables.as_markdown(report)]
    shared = "".join([*forms, tuning.as_text(), json.dumps(tuning.as_dict())]).lower()
    assert not any(part in shared for part in ("qz", "wq"))
