import pytest
from playwright.sync_api import expect

from sandbox.prompts import sampling_prompt
from support.browser import TEXT_TO_IMAGE

SELECTOR = "AttentionPackSelector"


@pytest.mark.quick
def test_it_shows_which_backends_work_and_why_the_others_do_not(frontend, server):
    backends = {backend["name"]: backend for backend in server.get("/attention_pack/status")["backends"]}
    frontend.add_node(SELECTOR)
    frontend.set_inputs(SELECTOR, backend="flash_ck")
    expect(frontend.cards).to_contain_text(f"flash_ck cannot run here{backends['flash_ck']['reason']}")
    expect(frontend.cards).to_contain_text("Another backend will take its calls.")
    frontend.set_inputs(SELECTOR, strict=True)
    expect(frontend.cards).to_contain_text("The run will stop.")

    frontend.cards.get_by_text("backends work here").click()
    for name, backend in backends.items():
        line = frontend.cards.locator(f"[data-backend={name}]")
        expect(line).to_be_visible()
        expect(line).to_contain_class("ap-good" if backend["available"] else "ap-off")
        assert backend["reason"] in line.inner_text()


def test_a_guard_event_raises_one_toast_and_the_backend_can_be_brought_back(frontend, server):
    frontend.open_small(TEXT_TO_IMAGE)
    frontend.add_node("Misbehave", (0, 600))
    frontend.set_inputs("Misbehave", backend="fa2_triton", fault="nan")
    frontend.connect("CheckpointLoaderSimple", 0, "Misbehave", "model")
    frontend.connect("Misbehave", 0, SELECTOR, "model")
    frontend.set_inputs(SELECTOR, backend="fa2_triton")
    frontend.run()

    expect(frontend.toasts).to_have_count(1)
    for words in ("Attention Pack guard", "fa2_triton", "NaN"):
        expect(frontend.toasts).to_contain_text(words)
    assert "fa2_triton" not in frontend.last_run()
    expect(frontend.cards).to_contain_text("fa2_triton was set aside")

    frontend.cards.get_by_role("button", name="Bring back").click()
    expect(frontend.cards).to_contain_text("fa2_triton works here")
    assert server.get("/attention_pack/status")["set_aside"] == []


def test_a_result_goes_to_the_workflow_that_was_queued_and_not_the_one_on_screen(frontend, server):
    frontend.open_small(TEXT_TO_IMAGE)
    frontend.set_inputs(SELECTOR, backend="sdpa_math")
    frontend.save("queued")
    frontend.press_run()
    frontend.open_template(TEXT_TO_IMAGE)  # Its selector has the same id.
    frontend.outputs()

    from_a_script = sampling_prompt("unet", {"backend": "sdpa"})
    from_a_script["2"] = from_a_script.pop("selector")
    from_a_script["sampler"]["inputs"]["model"] = ["2", 0]
    with frontend.page.expect_response("**/attention_pack/status"):  # which it reads after each report
        server.post("/prompt", {"prompt": from_a_script})

    expect(frontend.cards).not_to_contain_text("Last run")
    frontend.switch_to("queued")
    assert list(frontend.last_run()) == ["sdpa_math"]


def test_it_promises_a_stop_only_while_it_is_in_force(frontend):
    frontend.open_small(TEXT_TO_IMAGE)
    frontend.set_inputs(SELECTOR, backend="flash_ck", strict=True)
    card = frontend.cards.filter(has_text="flash_ck cannot run here")

    def expect_stop(stops, edit):
        frontend.on_node(SELECTOR, edit)
        frontend.end_edit()
        expect(card.get_by_text("The run will stop.")).to_have_count(int(stops))

    expect_stop(False, "node.mode = 4")
    expect_stop(True, "node.mode = 0")
    later = f"app.graph.getNodeById({frontend.add_node(SELECTOR, (0, 600))!r})"
    expect_stop(False, f"node.connect(0, {later}, 0); {later}.connect(0, app.graph.findNodesByType('KSampler')[0], 0)")
    expect_stop(True, f"{later}.widgets.find(({{ name }}) => name === 'start_step').value = 1")


def test_a_long_wait_in_a_run_is_shown_while_it_lasts(frontend):
    frontend.plant_event("attention_pack.busy", message="Compiling the kernel.")
    expect(frontend.page.locator(".ap-busy")).to_contain_text("Compiling the kernel.")
    frontend.plant_event("attention_pack.busy", message=None)
    expect(frontend.page.locator(".ap-busy")).to_have_count(0)


def test_two_samplers_on_one_selector_are_added_up_and_the_next_run_starts_afresh(frontend):
    frontend.open_small(TEXT_TO_IMAGE)
    frontend.set_inputs(SELECTOR, backend="sdpa")
    frontend.page.evaluate(
        """() => {
            const [first, decode] = ["KSampler", "VAEDecode"].map((kind) => app.graph.findNodesByType(kind)[0]);
            const second = LiteGraph.createNode("KSampler");
            app.graph.add(second);
            second.widgets.find((widget) => widget.name === "steps").value = 2;
            for (const slot of [0, 1, 2]) first.getInputNode(slot).connect(0, second, slot);
            first.connect(0, second, 3);
            second.connect(0, decode, 0);
        }"""
    )
    frontend.run()
    expect(frontend.cards).to_contain_text("sdpa16 calls")
    frontend.set_inputs(SELECTOR, backend="sdpa_math")
    frontend.run()
    expect(frontend.cards).to_contain_text("sdpa_math16 calls")
    assert list(frontend.last_run()) == ["sdpa_math"]

    frontend.set_inputs(SELECTOR, backend="sparse_triton", density=0.5)
    expect(frontend.cards).to_contain_text("density is set, and overrides max_error.")
    frontend.run()
    expect(frontend.cards.locator(".ap-sparse")).to_have_count(2)


def test_a_result_stays_with_its_selector_through_undo_and_with_its_tab_among_copies(frontend):
    for backend in ("sdpa", "sdpa_math"):
        frontend.open_small(TEXT_TO_IMAGE)
        frontend.set_inputs(SELECTOR, backend=backend)
        frontend.save(f"on-{backend}-alone")
        frontend.run()
    frontend.switch_to("on-sdpa-alone")
    assert list(frontend.last_run()) == ["sdpa"]

    frontend.end_edit()
    old = frontend.on_node(SELECTOR, "app.graph.remove(node); return node.id")
    frontend.on_node("KSampler", f"app.graph.add(Object.assign(LiteGraph.createNode('{SELECTOR}'), {{ id: {old!r} }}))")
    frontend.set_inputs(SELECTOR, backend="sdpa")
    frontend.connect("CheckpointLoaderSimple", 0, SELECTOR, "model")
    frontend.end_edit()
    expect(frontend.page.locator(".ap-card")).to_contain_text("sdpa works here")
    expect(frontend.page.locator(".ap-last-run")).to_have_count(0)
    frontend.command("Comfy.Undo")
    assert list(frontend.last_run()) == ["sdpa"]


def test_a_selector_that_another_pack_links_only_in_the_prompt_shows_its_run(frontend):
    frontend.open_small(TEXT_TO_IMAGE)
    frontend.set_inputs(SELECTOR, backend="sdpa")
    frontend.on_node(
        "KSampler",
        """const [selector, convert] = [node.getInputNode(0), app.graphToPrompt];
        node.disconnectInput(0);
        app.graphToPrompt = async (...args) => {
            const prompt = await convert.apply(app, args);
            prompt.output[node.id].inputs.model = [`${selector.id}`, 0];
            return prompt;
        };""",
    )
    frontend.run()
    assert frontend.last_run() == {"sdpa": "8 calls"}


def test_a_selector_inside_a_subgraph_shows_its_run(frontend):
    frontend.open_small(TEXT_TO_IMAGE)
    frontend.set_inputs(SELECTOR, backend="sdpa", start_step=1)
    frontend.page.evaluate(
        "kind => { window.inner = app.graph.convertToSubgraph(new Set(app.graph.findNodesByType(kind))) }",
        SELECTOR,
    )
    frontend.run()
    frontend.page.evaluate("() => { app.canvas.openSubgraph(inner.subgraph, inner.node) }")
    assert frontend.last_run()["sdpa"] == "4 calls"
