import json
from pathlib import Path

import pytest

from attention_pack.tools.benchmark import tables
from attention_pack.tools.benchmark.lineup import precision_of
from attention_pack.tools.benchmark.report import Case, Report, Row

SAMPLE = Path(__file__).with_name("samples") / "report-v1.json"


def case(name="case", **seconds):
    rows = [Row(backend, precision_of(backend), seconds=time, ran=[backend]) for backend, time in seconds.items()]
    return Case(name, "", rows)


def report(*cases, **options):
    return Report("shapes", {}, list(cases), **options)


@pytest.mark.parametrize(
    ("lowest", "winner"), [("full", "fa2_triton"), ("int8", "sage_triton"), ("fp8", "sage_triton_fp8")]
)
def test_the_winner_is_exact_enough_and_a_selector_can_run_it(lowest, winner):
    times = case(sdpa=5, fa2_triton=4, sage_triton=3, sage_triton_fp8=2, sageattention_32x16=1)
    assert report(times, lowest_precision=lowest).winner == winner
    assert [(row.rank, row.speedup) for row in times.rows] == [(1, 5), (2, 2.5), (3, 5 / 3), (4, 1.25), (5, 1)]


def test_a_tie_goes_to_the_more_exact():
    assert report(case(sdpa=1.01, sage_triton=1)).winner == "sdpa"


@pytest.mark.parametrize(("forced", "winner"), [(1.05, "sdpa_cudnn"), (1.5, "sdpa")])
def test_sdpa_yields_to_the_kernel_that_it_ran(forced, winner):
    assert report(case(sdpa=1, sdpa_cudnn=forced, sdpa_flash=2)).winner == winner


def test_a_backend_that_was_wrong_once_does_not_win():
    spoilt = case(sdpa=2, sage_triton=1)
    spoilt.row("sage_triton").reject("wrong", "")
    result = report(case(sdpa=2, sage_triton=1), spoilt)
    assert (result.cases[0].winner, result.winner, result.found_fault) == ("sage_triton", "sdpa", True)


@pytest.mark.parametrize(("second_choice", "winner"), [("sdpa", "auto"), ("fa2_triton", "fa2_triton")])
def test_auto_wins_only_by_choosing(second_choice, winner):
    first, second = case(sdpa=3, fa2_triton=1, auto=0.9), case(sdpa=1, fa2_triton=2, auto=1)
    first.row("auto").ran, second.row("auto").ran = ["fa2_triton"], [second_choice]
    assert report(first, second).winner == winner


def test_names_and_messages_stay_text():
    hostile = case("[a](b) <img>\x1b[2J", sdpa=1, fa2_triton=1)
    hostile.row("fa2_triton").reject("failed", "a | b\n# c")
    markdown = tables.as_markdown(report(hostile))
    assert r"### \[a\](b) \<img\> \[2J" in markdown
    assert r"| - | fa2_triton | - | - | FAILED: a \| b \# c |" in markdown
    assert "\x1b" not in tables.as_text(report(hostile))


def test_every_field_of_version_1_is_still_written():
    stored = json.loads(SAMPLE.read_text())
    cases = [Case(**{**each, "rows": [Row(**row) for row in each["rows"]]}) for each in stored["cases"]]
    fields = {name: value for name, value in stored.items() if name not in ("format", "version", "cases")}
    assert json.loads(Report(cases=cases, **fields).as_json()) == stored
