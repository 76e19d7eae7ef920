"""What Capture saved, and the pack's own sentence when a run stops."""

from playwright.sync_api import expect

from support.browser import TEXT_TO_IMAGE

SELECTOR, CAPTURE, BENCHMARK = (f"AttentionPack{kind}" for kind in ("Selector", "Capture", "Benchmark"))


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
