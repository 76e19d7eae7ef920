"""An answer that was slow on its way must not replace what the page has learnt since."""

from playwright.sync_api import expect

CALLS = {"calls": {"sdpa_math": 2}, "notes": [], "finished": True}


def test_a_reading_of_always_on_from_mid_run_does_not_hide_the_end_of_the_run(frontend, server):
    begun = {"prompt_id": "job", "backend": "sdpa_math", "parts": {"text encoder": CALLS}}
    reading = server.get("/attention_pack/always_on") | {"backend": "sdpa_math", "last_run": begun}
    with frontend.late_answer("/attention_pack/always_on", reading) as wait_until_asked:
        controls = frontend.open_panel().locator(".ap-always-on")
        wait_until_asked()
        frontend.plant_event("attention_pack.always_on", **begun | {"parts": {"text encoder": CALLS, "VAE": CALLS}})
    expect(controls).to_contain_text("On for every workflow")
    assert controls.locator(".ap-part").all_text_contents() == ["Text encodersdpa_math2 calls", "VAEsdpa_math2 calls"]


def test_a_reading_from_before_the_tuner_started_does_not_show_it_idle(frontend):
    job = {"state": "running", "fraction": 0.1, "elapsed": 1, "budget": 9, "message": "", "tried": 3, "winners": []}
    for route in ("tune", "tune/start"):
        frontend.page.route(f"**/attention_pack/{route}", lambda route: route.fulfill(json=job))
    with frontend.late_answer("/attention_pack/tune", {"state": "idle"}) as wait_until_asked:
        panel = frontend.open_panel()
        wait_until_asked()
        panel.get_by_role("button", name="Tune this GPU").click()
        frontend.settle()
    expect(panel).to_contain_text("3 candidates tried")


def test_an_older_list_of_captures_does_not_replace_a_newer_one(frontend, server):
    def listing(*captures):
        answer = server.get(route)
        answer["AttentionPackBenchmark"]["input"]["required"]["capture"][1]["options"] = captures
        return answer

    def announce_a_capture():
        frontend.plant_event("attention_pack.captured", node_id="1", folder="", files=["call"], problem=None)

    route = "/object_info/AttentionPackBenchmark"
    frontend.add_node("AttentionPackBenchmark")
    frontend.page.route(f"**{route}", lambda request: request.fulfill(json=listing("first", "second")))
    with frontend.late_answer(route, listing("first")) as wait_until_asked:
        announce_a_capture()
        wait_until_asked()
        announce_a_capture()
        frontend.settle()
    widget = "app.graph.findNodesByType('AttentionPackBenchmark')[0].widgets.find(({ name }) => name === 'capture')"
    frontend.page.wait_for_function(f"() => {widget}.options.values.includes('second')", polling=250)
