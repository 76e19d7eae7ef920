"""Each template, opened from ComfyUI's template browser and run with its Run button."""

import json
import urllib.error

import pytest
from playwright.sync_api import expect

from sandbox.comfy_server import PACK_FOLDER, TINY_CHECKPOINT
from sandbox.locations import ROOT
from support.browser import NO_MODEL, ON_CHECKPOINT, TEXT_TO_IMAGE

TEXT_TO_VIDEO = "Text to video with sparse attention"
TWO_SAMPLERS = "Wan 2.2 with sparse attention"
TEMPLATES = (NO_MODEL, ON_CHECKPOINT, TEXT_TO_IMAGE, TEXT_TO_VIDEO, TWO_SAMPLERS)


def read(name):
    return json.loads((ROOT / "example_workflows" / f"{name}.json").read_text(encoding="utf-8"))


def report_in(outputs):
    [[report]] = [each["attention_pack_benchmark"] for each in outputs.values() if "attention_pack_benchmark" in each]
    return report


def assert_charted(card, case):
    expect(card).to_contain_text(case["description"])
    rows = card.locator("tbody tr")
    assert rows.evaluate_all("rows => rows.map((row) => row.dataset.backend)") == [r["backend"] for r in case["rows"]]
    fastest = case["rows"][0]["seconds"]
    for row, line in zip(case["rows"], rows.all(), strict=True):
        assert row["status"] == "ok", row
        filled, track = (line.locator(part).bounding_box()["width"] for part in (".ap-bar-fill", ".ap-bar"))
        assert filled / track == pytest.approx(fastest / row["seconds"], abs=0.03)
        shown_error = line.locator("td").nth(3).inner_text().strip("<%")
        assert float(shown_error) == pytest.approx(100 * row["error"], rel=0.05, abs=0.001)


@pytest.fixture
def offline(frontend):
    """ComfyUI looks missing files up on the internet. The test server's content policy blocks that, and says so."""
    yield
    frontend.page.close()
    frontend.console[:] = [(text, source) for text, source in frontend.console if "Content Security" not in text]


def test_the_template_browser_lists_each_with_its_thumbnail(frontend, server):
    assert sorted(server.get("/workflow_templates")[PACK_FOLDER]) == sorted(TEMPLATES)
    frontend.browse_templates()
    for name in TEMPLATES:
        thumbnail = frontend.page.get_by_test_id(f"template-workflow-{name}").locator("img").first
        expect(thumbnail).to_have_js_property("naturalWidth", 512)


@pytest.mark.usefixtures("offline")
def test_templates_hold_a_value_for_each_input_that_our_nodes_have_today(frontend):
    for name in TEMPLATES:
        frontend.open_workflow(read(name))
        stored, loaded = (
            {node["id"]: node["widgets_values"] for node in workflow["nodes"] if "AttentionPack" in node["type"]}
            for workflow in (read(name), frontend.workflow())
        )
        assert stored
        assert loaded == stored


def test_benchmark_without_a_model(frontend):
    frontend.open_template(NO_MODEL)
    expect(frontend.cards).to_contain_text("Press Run")
    assert frontend.prompt()["1"]["inputs"] == read("api/benchmark")["1"]["inputs"]

    report = report_in(frontend.run())
    expect(frontend.cards).to_contain_text(f"Pick {report['winner']}")
    assert [case["name"] for case in report["cases"]] == ["sd15", "sdxl", "flux"]
    for case in report["cases"]:
        frontend.cards.get_by_role("button", name=case["name"], exact=True).click()
        assert_charted(frontend.cards, case)
        expect(frontend.cards.locator(".ap-winner")).to_have_attribute("data-backend", report["winner"])
    assert json.loads(frontend.download("JSON"))["cases"] == report["cases"]
    expect(frontend.toasts).to_have_count(0)

    saved = frontend.save("measured")
    assert saved["nodes"][0]["properties"]["attention_pack_benchmark"].items() >= report.items()
    frontend.load()
    assert_charted(frontend.cards, report["cases"][0])


def test_benchmark_on_a_checkpoint(frontend):
    frontend.open_small(ON_CHECKPOINT)
    frontend.set_inputs("AttentionPackBenchmark", backends="fa2_triton, flash_ck")
    assert frontend.prompt()["1"]["inputs"]["ckpt_name"] == TINY_CHECKPOINT  # whichever the user has

    outputs = frontend.run()
    [case] = report_in(outputs)["cases"]
    assert {row["backend"] for row in case["rows"]} == {"sdpa", "comfyui", "fa2_triton"}
    assert_charted(frontend.cards, case)
    expect(frontend.cards).to_contain_text("Per step")
    expect(frontend.cards).to_contain_text("1 backend could not run")
    assert [len(each["images"]) for each in outputs.values() if "images" in each] == [1]


def test_text_to_image(frontend):
    frontend.open_small(TEXT_TO_IMAGE)
    expect(frontend.cards).to_contain_text("auto works here")
    frontend.set_inputs("AttentionPackSelector", backend="sage_triton", cross_backend="sdpa")

    outputs = frontend.run()
    assert [len(each["images"]) for each in outputs.values()] == [1]
    calls = {"sage_triton": "4 calls", "sdpa": "4 calls"}  # two steps of two blocks, each with both kinds of call
    assert frontend.last_run() == calls
    expect(frontend.toasts).to_have_count(0)

    saved = frontend.save("sampled")
    frontend.load()
    assert frontend.last_run() == calls
    assert frontend.prompt()["2"]["inputs"]["backend"] == "sage_triton"
    assert "calls" not in json.dumps(saved)


@pytest.mark.usefixtures("offline")
@pytest.mark.parametrize(("name", "files", "max_errors"), [(TEXT_TO_VIDEO, 3, [0.17]), (TWO_SAMPLERS, 6, [0.1, 0.1])])
def test_a_video_template_lacks_only_files_that_comfyui_offers(frontend, server, name, files, max_errors):
    frontend.open_workflow(read(name))
    prompt = frontend.prompt()
    models = [prompt[node["inputs"]["model"][0]] for node in prompt.values() if "KSampler" in node["class_type"]]
    assert [(model["inputs"]["backend"], model["inputs"]["max_error"]) for model in models] == [
        ("sparse_triton", max_error) for max_error in max_errors
    ]
    with pytest.raises(urllib.error.HTTPError) as refusal:
        server.post("/prompt", {"prompt": prompt})
    faults = [fault for node in json.load(refusal.value)["node_errors"].values() for fault in node["errors"]]
    offered = [model for node in read(name)["nodes"] for model in node["properties"].get("models", ())]
    assert sorted(fault["extra_info"]["received_value"] for fault in faults) == sorted(it["name"] for it in offered)
    assert all(it["url"].endswith(f"/{it['directory']}/{it['name']}") for it in offered)
    frontend.page.get_by_role("button", name="View details").click()
    expect(frontend.page.get_by_test_id("missing-model-download")).to_have_count(files)


def test_a_sparse_run_shows_its_density(frontend):
    frontend.open_small(TEXT_TO_IMAGE)
    frontend.set_inputs("AttentionPackSelector", backend="sparse_triton", density=1)
    frontend.run()
    assert frontend.last_run() == {"sage_triton": "6 calls", "sparse_triton": "2 calls"}
    expect(frontend.cards).to_contain_text("computed 100% of the attention exactly")


def test_the_winner_plugs_into_the_selector(frontend):
    frontend.open_small(TEXT_TO_IMAGE)
    frontend.add_node("AttentionPackBenchmark", (0, 900))
    frontend.set_inputs("AttentionPackBenchmark", shapes="sdxl", backends="sdpa_math", seconds=0.01)
    frontend.connect("AttentionPackBenchmark", 0, "AttentionPackSelector", "backend")
    winner = report_in(frontend.run())["winner"]
    assert list(frontend.last_run()) == [winner]
    expect(frontend.cards.filter(has_text="Last run")).not_to_contain_text("auto works here")
