import json
from pathlib import Path

import pytest

from attention_pack.tools.benchmark import tables
from attention_pack.tools.benchmark.remarks import remarks
from attention_pack.tools.benchmark.report import Case, Report
from attention_pack.tools.harness.lineup import precision_of
from attention_pack.tools.harness.row import Row

SAMPLE = Path(__file__).with_name("samples") / "report-v1.json"


def case(name="case", **seconds):
    precisions = {backend: "full" if backend == "comfyui" else precision_of(backend) for backend in seconds}
    rows = [Row(backend, precisions[backend], seconds=time, ran=[backend]) for backend, time in seconds.items()]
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


@pytest.mark.parametrize(
    ("seconds", "words"),
    [
        ({"sdpa": 1, "sdpa_flash": 1.04}, "not the pick: sdpa. Its own choice of kernel can change"),
        ({"sdpa": 1.01, "sage_triton": 1}, "not the pick: sage_triton. Within 2%, the more exact"),
        ({"sdpa": 2, "sage_triton_fp8": 1}, "not the pick: sage_triton_fp8. lowest_precision is int8."),
        ({"sdpa": 2, "sageattention_32x16": 1}, "no selector offers them"),
        ({"sdpa": 2, "sparse_triton": 1}, "changes the result"),
        ({"sdpa": 2, "comfyui": 1}, "No selector beats the model as it is"),
    ],
)
def test_a_pick_that_is_not_the_fastest_says_why(seconds, words):
    result = report(case(**seconds))
    (remark,) = remarks(result)
    assert words in remark
    assert tables.as_text(result).endswith(f"Pick {result.winner}.\n{remark}\n")
    assert f"**Pick {result.winner}.** {remark}" in tables.as_markdown(result)


def test_auto_is_not_a_rival_of_the_backend_that_it_ran():
    times = case(sdpa=2, fa2_triton=1.1, auto=1)
    times.row("auto").ran = ["fa2_triton"]
    assert "timed a second time" in remarks(report(times))[0]


@pytest.mark.parametrize(("spread", "level"), [(None, False), (0.1, False), (0.3, True)])
def test_a_lead_within_the_noise_is_called_level(spread, level):
    times = case(sdpa=1.1, fa2_triton=1, sage_triton=2)
    times.row("sdpa").spread = spread
    assert remarks(report(times)) == ["Within the noise of the timings, fa2_triton is level with sdpa."] * level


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
