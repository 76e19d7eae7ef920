import pytest
from playwright.sync_api import expect

from sandbox.locations import ROOT

KINDS = ("Selector", "VAESelector", "TextEncoderSelector", "Benchmark", "Capture", "Doctor")
NODES = [f"AttentionPack{kind}" for kind in KINDS]


def help_page(node):
    return (ROOT / "web" / "docs" / f"{node}.md").read_text(encoding="utf-8")


def test_these_are_all_our_nodes(server):
    assert {name for name in server.get("/object_info") if name.startswith("AttentionPack")} == set(NODES)


@pytest.mark.parametrize("node", NODES)
def test_every_input_and_output_has_a_tooltip_and_every_input_is_on_the_help_page(server, node):
    schema = server.get(f"/object_info/{node}")[node]
    inputs = {**schema["input"].get("required", {}), **schema["input"].get("optional", {})}
    assert schema["description"]
    assert inputs
    assert [name for name, (_, options) in inputs.items() if not options.get("tooltip")] == []
    assert all(schema["output_tooltips"])
    assert [name for name in inputs if f"`{name}`" not in help_page(node)] == []


def test_comfyui_shows_each_help_page(frontend):
    for node in NODES:
        node_id = frontend.add_node(node)
        frontend.page.evaluate("id => app.canvas.selectItems([app.graph.getNodeById(id)])", node_id)
        frontend.page.get_by_role("button", name="Node Info").click()
        heading = help_page(node).splitlines()[0].removeprefix("# ")
        expect(frontend.page.locator(".node-help-content").get_by_role("heading", name=heading).first).to_be_visible()
        assert frontend.page.locator(".node-help-content").evaluate("page => page.scrollWidth <= page.clientWidth"), (
            node
        )
        expect(frontend.page.locator(".node-help-content table")).to_have_count(0)  # The panel is too narrow for one.
        frontend.command("Comfy.Canvas.DeleteSelectedItems")
    # ComfyUI asks for a translated page first.
    frontend.console[:] = [(text, url) for text, url in frontend.console if not url.endswith("/en.md")]
