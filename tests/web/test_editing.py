"""The displays under ordinary editing, in both node renderers, on the oldest frontend and the newest."""

import json
import os

import pytest
from playwright.sync_api import expect

from support.browser import NO_MODEL, TEXT_TO_IMAGE
from support.random_editing import edit_and_run_at_random

SELECTOR, BENCHMARK, DOCTOR = (f"AttentionPack{kind}" for kind in ("Selector", "Benchmark", "Doctor"))
pytestmark = pytest.mark.parametrize("server", ["oldest", "newest"], indirect=True, scope="package")


@pytest.fixture(params=["canvas", "vue"])
def tab(frontend, request):
    frontend.vue = request.param == "vue"
    frontend.look("dark", frontend.vue)
    return frontend


def is_modified(tab):
    return tab.page.evaluate("() => app.extensionManager.workflow.activeWorkflow.isModified")


def height(tab, kind=SELECTOR):
    tab.settle()
    if tab.vue:
        return tab.page.locator(".lg-node", has=tab.page.locator(".ap-card")).evaluate("node => node.offsetHeight")
    return tab.on_node(kind, "return node.size[1]")


def expect_inputs(tab, *names):
    if tab.vue:
        holder = tab.page.locator(".lg-node", has=tab.page.locator(".ap-card"))
        for name in ("backend", "cross_backend", "start_step", "strict", "max_error", "density"):
            expect(holder.get_by_text(name, exact=True)).to_have_count(int(name in names))
    else:
        tab.settle()
        rows = tab.on_node(SELECTOR, "return node.getLayoutWidgets().map(({ name }) => name)")
        assert rows == [*names, "attention_pack_display"]


def test_undo_a_run_and_a_tab_switch_leave_the_selector_true_and_unedited(tab):
    tab.open_small(TEXT_TO_IMAGE)
    tab.set_inputs("KSampler", control_after_generate="fixed")
    expect(tab.cards).to_contain_text("auto works here")
    tab.end_edit()
    plain = height(tab)

    for backend, words in (("flash_ck", "flash_ck cannot run here"), ("sdpa", "sdpa works here")):
        tab.set_inputs(SELECTOR, backend=backend)
        tab.page.evaluate("() => window.dispatchEvent(new MouseEvent('mouseup'))")  # before the node has grown
        expect(tab.cards).to_contain_text(words)
        tab.end_edit()
    for words in ("flash_ck cannot run here", "auto works here"):
        tab.command("Comfy.Undo")
        expect(tab.cards).to_contain_text(words)
        tab.end_edit()
    tab.set_inputs(SELECTOR, backend="sdpa")
    expect(tab.cards).to_contain_text("sdpa works here")

    name = f"edited-{'vue' if tab.vue else 'canvas'}"
    tab.save(name)
    tab.cards.get_by_text("backends work here").dispatch_event("click")
    expect(tab.cards.locator("[data-backend=sdpa]")).to_be_visible()
    assert height(tab) > plain + 200
    tab.end_edit()
    assert not is_modified(tab)

    tab.command("Comfy.NewBlankWorkflow")
    expect(tab.cards).to_have_count(0)
    tab.switch_to(name)
    expect(tab.cards).to_contain_text("sdpa works here")
    if tab.cards.locator("[data-backend=sdpa]").is_visible():  # Newer frontends keep the node, and so its fold.
        tab.cards.get_by_text("backends work here").dispatch_event("click")
    assert height(tab) == pytest.approx(plain, abs=20)

    tab.set_inputs("KSampler", seed=1 + tab.vue)
    tab.on_node("SaveImage", "node.setSize([600, 600])")  # ComfyUI would grow it around the image.
    tab.end_edit()
    before = tab.on_node(SELECTOR, "return node.serialize()")
    tab.run()
    assert tab.last_run() == {"sdpa": "8 calls"}
    assert height(tab) > plain + 20
    assert tab.on_node(SELECTOR, "return node.serialize()") == before
    expect(tab.cards).not_to_contain_text("did not run it again")
    tab.run()
    expect(tab.cards).to_contain_text("did not run it again")


def test_the_selector_shows_the_inputs_in_use_and_what_is_wrong_with_them(tab):
    tab.add_node(SELECTOR)
    expect(tab.cards).to_contain_text("auto works here")
    expect_inputs(tab, "backend")
    tab.set_inputs(SELECTOR, backend="sparse_triton")
    expect_inputs(tab, "backend", "max_error")

    tab.page.get_by_role("button", name="Show advanced inputs" if tab.vue else "More inputs").click()
    tab.set_inputs(SELECTOR, start_step=10_000)
    expect(tab.cards).to_contain_text("start_step 10000 and end_step 10000 cover no step")
    tab.page.get_by_role("button", name="Hide advanced inputs" if tab.vue else "Fewer inputs").click()
    expect_inputs(tab, "backend", "start_step", "max_error")
    tab.set_inputs(SELECTOR, start_step=1)
    expect(tab.cards).not_to_contain_text("cover no step")

    tab.open_workflow({key: value for key, value in tab.workflow().items() if key != "id"})
    expect(tab.cards).to_contain_text("sparse_triton")
    expect_inputs(tab, "backend", "start_step", "max_error")


def test_the_forecast_follows_links_and_promoted_inputs(tab):
    tab.add_node(SELECTOR)
    tab.set_inputs(SELECTOR, backend="flash_ck")
    tab.add_node("PrimitiveBoolean", (0, 600))
    tab.connect("PrimitiveBoolean", 0, SELECTOR, "strict")
    expect(tab.cards).to_contain_text("Another backend will take its calls.")
    tab.end_edit()
    tab.set_inputs("PrimitiveBoolean", value=True)
    tab.end_edit()
    expect(tab.cards).to_contain_text("The run will stop.")

    tab.on_node(
        SELECTOR,
        """const { subgraph, node: host } = app.graph.convertToSubgraph(new Set([node]));
        const [inner] = subgraph.nodes;
        const slot = inner.inputs.find(({ name }) => name === "backend");
        subgraph.addInput("engine", slot.type).connect(slot, inner);
        window.host = host;""",
    )
    tab.page.evaluate("() => { host.widgets.find(({ name }) => name === 'engine').value = 'flash_attn' }")
    tab.end_edit()
    assert [node["inputs"]["backend"] for node in tab.prompt().values() if "backend" in node["inputs"]] == [
        "flash_attn"
    ]
    tab.page.evaluate("() => { app.canvas.openSubgraph(host.subgraph, host) }")
    expect(tab.cards).to_contain_text("flash_attn cannot run here")
    expect(tab.cards).to_contain_text("The run will stop.")


def test_a_node_is_as_large_as_it_is_drawn_and_lists_a_new_capture(tab, server):
    tab.add_node(BENCHMARK)
    expect(tab.cards).to_contain_text("Press Run")
    tab.settle()
    title = tab.page.evaluate("() => LiteGraph.NODE_TITLE_HEIGHT") if tab.vue else 0
    assert height(tab, BENCHMARK) == pytest.approx(tab.on_node(BENCHMARK, "return node.size[1]") + title, abs=20)

    name = f"new-{'vue' if tab.vue else 'canvas'}"
    (folder := server.base / "output" / "attention_pack" / "captures" / name).mkdir(parents=True)
    (folder / "call.safetensors").touch()
    with tab.page.expect_response(f"**/object_info/{BENCHMARK}"):
        tab.plant_event("attention_pack.captured", files=["call.safetensors"])
    tab.settle()
    if tab.vue:
        tab.page.locator(".lg-node").get_by_text("none", exact=True).click()
        expect(tab.page.get_by_role("option", name=f"{name}/", exact=True)).to_have_count(1)
    else:
        assert f"{name}/" in tab.on_node(BENCHMARK, "return node.widgets[3].options.values")


def test_any_series_of_edits_and_runs_shows_the_result_of_the_inputs_on_screen(tab, server):
    seed = int(os.environ.get("ATTENTION_PACK_SEED", 2 * ("frontend" in str(server.process.args)) + tab.vue))
    edit_and_run_at_random(tab, seed, moves=int(os.environ.get("ATTENTION_PACK_MOVES", 14)))
    from_unpacking = "Missing Link ID when unpacking", "input.link is deprecated"  # ComfyUI's, of its own code
    tab.console[:] = [each for each in tab.console if not each[0].startswith(from_unpacking)]


def test_the_wheel_scrolls_the_doctors_report(tab):
    node = tab.add_node(DOCTOR)
    fault = {"severity": "error", "title": "A fault", "cause": "Why.", "fix": "Run `mend it`.", "commands": []}
    report = {"facts": {}, "findings": [fault] * 20, "backends": [], "text": ""}
    tab.plant_result(node, report)
    expect(tab.cards.locator("code").first).to_have_text("mend it")
    expect(tab.cards).not_to_contain_text("`")

    scale = tab.page.evaluate("() => app.canvas.ds.scale")
    tab.cards.get_by_text("A fault").nth(1).hover()
    tab.page.mouse.wheel(0, 120)
    tab.page.wait_for_function("() => document.querySelector('.ap-scroll').scrollTop > 0")
    assert tab.page.evaluate("() => app.canvas.ds.scale") == scale


def test_a_chart_belongs_to_its_file_its_inputs_and_its_run(frontend, server):
    frontend.open_template(NO_MODEL)
    frontend.set_inputs(BENCHMARK, shapes="sdxl", backends="sdpa_math", seconds=0.01)
    copy = frontend.save("original")
    server.post("/userdata/workflows%2Fcopy.json", copy)
    frontend.run()
    expect(frontend.cards).to_contain_text("Pick ")
    expect(frontend.cards).not_to_contain_text("Out of date")
    report = json.loads(frontend.download("JSON"))
    [saved] = [path for path in (server.base / "output").rglob("*.json") if report["created"] in path.read_text()]
    assert report == json.loads(saved.read_bytes())
    assert frontend.download("Markdown") == saved.with_suffix(".md").read_text(encoding="utf-8")
    frontend.run()
    expect(frontend.cards).to_contain_text("ComfyUI kept this result")

    saved.write_text(json.dumps(report | {"created": "2026-01-01T00:00:00Z"}))
    frontend.cards.get_by_role("button", name="Markdown").dispatch_event("click")
    expect(frontend.toasts.filter(has_text="is another report")).to_have_count(1)
    assert json.loads(frontend.download("JSON")) == report

    frontend.set_inputs(BENCHMARK, shapes="flex")
    expect(frontend.cards).to_contain_text("Out of date: shapes changed")
    expect(frontend.cards.locator(".ap-bad")).to_contain_text("flex")
    frontend.set_inputs(BENCHMARK, shapes="sdxl")
    expect(frontend.cards).not_to_contain_text("Out of date")

    frontend.set_inputs(BENCHMARK, shapes="flux")
    frontend.press_run()
    frontend.page.evaluate(
        """async () => {
            const { workflow } = app.extensionManager;
            await workflow.syncWorkflows();
            const copy = await workflow.getWorkflowByPath("workflows/copy.json").load();
            await app.loadGraphData(copy.activeState, true, true, copy);
        }"""
    )
    # Newer frontends give the copy an id of its own, and warn.
    renumbered = [each for each in frontend.console if each[0].startswith("Cannot change graph ID")]
    assert renumbered or frontend.page.evaluate("() => app.graph.id") == copy["id"]
    frontend.console[:] = [each for each in frontend.console if each not in renumbered]
    frontend.outputs()
    frontend.page.wait_for_function("() => sessionStorage['attention_pack.results.v2'].includes('flux')", polling=250)
    frontend.settle()
    expect(frontend.cards).to_contain_text("Press Run. The chart")
    frontend.switch_to("original")
    expect(frontend.cards).to_contain_text("1 head of 128")
    expect(frontend.cards).not_to_contain_text("Out of date")
