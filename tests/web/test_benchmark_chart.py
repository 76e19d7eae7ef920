"""The chart, on reports that a run without a GPU does not give."""

from playwright.sync_api import expect


def report_of(workflow):
    return workflow["nodes"][0]["properties"]["attention_pack_benchmark"]


def test_rows_show_their_figures_or_why_they_have_none(frontend, saved_workflow):
    report = report_of(saved_workflow)
    [case] = report["cases"] = report["cases"][:1]
    plain = case["rows"][0] | {"precision": "full", "ran": [], "rank": None}
    timed = {"seconds": 0.00125, "speedup": 2.5, "error": 0.0314, "peak_bytes": 3 * 2**29}
    untimed = dict.fromkeys(timed)
    case["rows"] = [
        plain | timed | {"backend": "sage_triton_fp8", "precision": "fp8", "rank": 1},
        plain | timed | {"backend": "auto", "seconds": 12.5, "speedup": 0.001, "ran": ["sdpa"], "peak_bytes": None},
        plain | timed | {"backend": "fa2_triton", "seconds": 4.2e-5, "error": 0, "fallbacks": 1200},
        plain | untimed | {"backend": "sageattention", "status": "wrong", "detail": "it returned zeros"},
    ]
    report["winner"] = "fa2_triton"
    frontend.open_workflow(saved_workflow)

    expect(frontend.cards.locator("tbody tr")).to_have_count(4)
    rows = [line.locator("> *").all_text_contents() for line in frontend.cards.locator("tbody tr").all()]
    assert rows == [
        ["sage_triton_fp8fp8", "", "2.50×", "1.25 ms", "3.1%", "1.5 GiB"],
        ["autoran sdpa", "", "<0.01×", "12.5 s", "3.1%", "–"],
        ["fa2_triton1,200 calls fell back", "", "2.50×", "42.0 µs", "0", "1.5 GiB"],
        ["sageattention", "wrong: it returned zeros"],
    ]
    expect(frontend.cards).to_contain_text("Pick fa2_triton2.50× the speed of sdpa")
    expect(frontend.cards).to_contain_text("sage_triton_fp8 is fastest, but cannot win while lowest_precision is int8.")


def test_a_workflow_opens_whatever_its_report_holds(frontend, saved_workflow):
    del saved_workflow["id"]  # Each gets its own tab.
    sound = report_of(saved_workflow)
    expected = [
        (sound, f"Pick {sound['winner']}"),
        (sound | {"remarks": ["It is <b>level</b>."]}, "It is <b>level</b>."),
        (sound | {"winner": None}, "No backend gave a correct result"),
        (sound | {"version": 2}, "A newer Attention Pack made this report"),
        (sound | {"cases": [{"rows": 7}]}, "damaged"),
        (None, "Press Run. The chart"),
        ("text", "damaged"),
    ]
    for report, words in expected:
        saved_workflow["nodes"][0]["properties"]["attention_pack_benchmark"] = report
        frontend.open_workflow(saved_workflow)
        expect(frontend.cards).to_contain_text(words)
        assert frontend.prompt()["1"]["inputs"]["shapes"] == "sd15, sdxl, flux"
