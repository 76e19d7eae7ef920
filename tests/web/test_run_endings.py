"""What Capture saved, and the pack's own sentence when a run stops."""

from playwright.sync_api import expect

from support.browser import TEXT_TO_IMAGE

SELECTOR, CAPTURE, BENCHMARK = (f"AttentionPack{kind}" for kind in ("Selector", "Capture", "Benchmark"))
LISTED = f"app.graph.findNodesByType('{BENCHMARK}')[0].widgets.find(({{ name }}) => name === 'capture').options.values"


def test_capture_shows_what_it_saved_and_the_benchmark_lists_it_at_once(frontend):
    def listed(node_id):
        values = "id => app.graph.getNodeById(id).widgets.find(({ name }) => name === 'capture').options.values"
        return frontend.page.wait_for_function(f"id => ({values})(id).includes('capture/')", arg=node_id, polling=250)

    frontend.open_small(TEXT_TO_IMAGE)
    frontend.add_node(CAPTURE, (0, 600))
    frontend.connect(SELECTOR, 0, CAPTURE, "model")
    frontend.connect(CAPTURE, 0, "KSampler", "model")
    frontend.set_inputs(SELECTOR, backend="sdpa")
    frontend.set_inputs(CAPTURE, steps="5")
    benchmark = frontend.add_node(BENCHMARK, (900, 900))
    frontend.page.evaluate("id => { app.graph.getNodeById(id).mode = LiteGraph.NEVER }", benchmark)
    frontend.run()
    expect(frontend.page.locator(".ap-card", has_text="this sampler has 2 steps")).to_have_count(1)

    frontend.set_inputs(CAPTURE, steps="1")
    frontend.run()
    expect(frontend.page.locator(".ap-card", has_text="Saved 2 calls")).to_have_count(1)
    assert listed(benchmark)
    assert listed(frontend.add_node(BENCHMARK))


def test_a_chart_is_out_of_date_once_its_captures_change_and_an_error_goes_with_its_cause(frontend, server):
    frontend.open_small(TEXT_TO_IMAGE)
    frontend.add_node(CAPTURE, (0, 600))
    frontend.connect("CheckpointLoaderSimple", 0, CAPTURE, "model")
    frontend.connect(CAPTURE, 0, "KSampler", "model")
    frontend.set_inputs(CAPTURE, name="growing")
    frontend.add_node(BENCHMARK, (500, 600))
    frontend.set_inputs(BENCHMARK, shapes="", backends="sdpa", seconds=0.01)
    chart = frontend.page.locator(".ap-card", has_text="No shape was given")
    expect(chart).to_have_count(1)
    frontend.press_run()
    expect(chart).to_contain_text("That ended the last run")
    frontend.set_inputs(BENCHMARK, shapes="sdxl")
    expect(chart).to_have_count(0)

    frontend.run()
    frontend.page.wait_for_function(f"() => {LISTED}.includes('growing/')", polling=250)
    frontend.set_inputs(BENCHMARK, capture="growing/")
    frontend.on_node("SaveImage", "node.mode = LiteGraph.NEVER")
    frontend.run()
    chart = frontend.page.locator(".ap-card", has_text="step00_call000").filter(has_text="Pick ")
    expect(chart).not_to_contain_text("Out of date")
    frontend.on_node("SaveImage", "node.mode = LiteGraph.ALWAYS")
    frontend.set_inputs("KSampler", seed=1234)
    frontend.run()
    expect(chart).to_contain_text("Out of date: its capture files changed")


def test_a_cancelled_doctor_does_not_leave_its_last_verdict(frontend, server):
    doctor = frontend.add_node("AttentionPackDoctor")
    frontend.plant_result(doctor, {"facts": {}, "findings": [], "backends": [], "text": ""})
    expect(frontend.cards).to_contain_text("No faults found")
    frontend.page.evaluate("() => app.api.addEventListener('executing', () => app.api.interrupt(), { once: true })")
    frontend.press_run()
    expect(frontend.cards).to_have_text("The run was cancelled.")


def test_a_bad_input_and_a_strict_stop_are_told_in_our_words_on_the_selector(frontend):
    frontend.open_small(TEXT_TO_IMAGE)
    for inputs, words in (
        ({"start_step": 3, "end_step": 2}, "cover no step"),
        ({"start_step": 0, "backend": "flash_ck", "strict": True}, "flash_ck cannot run this call"),
    ):
        frontend.set_inputs(SELECTOR, **inputs)
        frontend.press_run()
        expect(frontend.toasts.filter(has_text=words)).to_have_count(1)
        expect(frontend.page.locator(".ap-last-run")).to_contain_text(words)

    frontend.page.evaluate("kind => { app.graph.findNodesByType(kind)[0].mode = 4 }", SELECTOR)  # bypassed
    frontend.run()
    expect(frontend.page.locator(".ap-last-run")).to_have_count(0)
