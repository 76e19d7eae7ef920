import dataclasses
import re

import pytest
import torch
from playwright.sync_api import expect

from attention_pack.attention_backends.names import BACKEND_NAMES
from attention_pack.system import gpu

# Whole, since the server keeps what an earlier test has tuned.
TUNED = {
    "source": "tuner",
    "tuned_shapes": 3,
    "tuned_tiles": 1,
    "raced_shapes": 0,
    "kept_trials": 40,
    "unfinished": False,
    "when": "2026-03-14T12:00:00+00:00",
}


def test_it_shows_the_machine_and_starts_stops_and_resumes_the_tuner(frontend, server):
    frontend.add_node("AttentionPackSelector")
    frontend.save("tuning")
    panel = frontend.open_panel()
    expect(panel).to_contain_text(torch.__version__)
    expect(panel).to_contain_text("Not tuned yet")
    expect(panel.locator("[data-backend]")).to_have_count(len(BACKEND_NAMES))

    panel.get_by_role("button", name="Tune").click()
    expect(panel).to_contain_text(re.compile("[1-9][0-9]* candidates? tried"))
    assert server.get("/attention_pack/tune")["state"] == "running"
    panel.get_by_role("button", name="Stop").click()
    expect(frontend.toasts).to_contain_text("Tuning was stopped")
    assert server.get("/attention_pack/tune")["state"] == "cancelled"
    expect(panel).to_contain_text("Partly tuned")

    panel.get_by_role("button", name="Resume tuning").click()
    expect(panel).to_contain_text("tried")
    frontend.load()  # A new page picks the running job up.
    frontend.open_panel().get_by_role("button", name="Stop").click()
    expect(frontend.toasts).to_contain_text("Tuning was stopped")


def test_it_names_the_card_and_says_when_it_was_tuned(frontend, server):
    def on_a_tuned_radeon(status):
        status["gpu"] = dataclasses.asdict(gpu.named("gfx1100")) | {"name": "AMD Radeon RX 7900 XTX"}
        status["tuning"] = TUNED
        next(each for each in status["backends"] if each["name"] == "sage_triton")["only_by_name"] = "it may freeze"

    assert server.get("/attention_pack/status")["tuning"].keys() == TUNED.keys()
    frontend.alter_status(on_a_tuned_radeon)
    panel = frontend.open_panel()
    for words in ("RX 7900 XTX", "gfx1100 (rdna3 config)", "Tuned on Mar 1", "3 shapes timed, 1 tile chosen."):
        expect(panel).to_contain_text(words)
    expect(panel.locator("[data-backend=sage_triton]")).to_contain_text("Runs only if you name it: it may freeze.")


@pytest.mark.parametrize("state", [{"tuned_shapes": 0}, {"unfinished": True}], ids=["no finals", "out of time"])
def test_tuning_that_was_left_unfinished_is_not_called_tuned(frontend, state):
    frontend.alter_status(lambda status: status.update(tuning=TUNED | state))
    expect(frontend.open_panel()).to_contain_text("Partly tuned40 trials kept, 1 tile chosen.")


def test_the_sage_switch_shows_what_the_server_holds(frontend, server):
    def answer(route):
        route.fulfill(json=route.fetch().json() | changes)

    changes = {"installed": False, "awaits_restart": True}
    frontend.page.route("**/attention_pack/sage", answer)
    controls = frontend.open_panel().locator(".ap-sage")
    switch = controls.get_by_role("checkbox")
    expect(controls).to_contain_text("which is not installed")
    for on, words in ((True, "Restart ComfyUI"), (False, "which is not installed")):
        switch.set_checked(on)
        expect(controls).to_contain_text(words)
        assert server.get("/attention_pack/sage")["on"] is on

    changes = {"installed": True, "on": True}
    frontend.page.evaluate("() => window.dispatchEvent(new Event('focus'))")
    expect(controls).to_contain_text("The real sageattention package is installed")
    expect(switch).to_be_disabled()
    expect(switch).not_to_be_checked()


def test_progress_is_followed_past_a_failed_poll(frontend):
    job = {"state": "running", "fraction": 0.1, "elapsed": 1, "budget": 9, "message": "", "winners": []}
    answers = [{"json": job | {"tried": 1}}, {"body": "not JSON"}, {"json": job | {"tried": 2, "state": "done"}}]
    frontend.page.route("**/attention_pack/tune/start", lambda route: route.fulfill(**answers.pop(0)))
    panel = frontend.open_panel()
    expect(panel).to_contain_text("backends work here")
    frontend.page.route("**/attention_pack/tune", lambda route: route.fulfill(**answers.pop(0)), times=2)
    panel.get_by_role("button", name="Tune").or_(panel.get_by_role("button", name="Resume tuning")).click()
    expect(panel).to_contain_text("Tuning is done")


def test_a_backend_that_is_set_aside_is_not_counted_as_working(frontend, server):
    backends = server.get("/attention_pack/status")["backends"]
    incident = {"backend": "sdpa", "cause": "wrong", "whole": True, "message": "sdpa returned zeros."}
    frontend.alter_status(lambda status: status.update(set_aside=[incident]))
    working = sum(backend["available"] for backend in backends) - 1
    expect(frontend.open_panel()).to_contain_text(f"{working} of {len(backends)} backends work here, 1 set aside")


def test_a_status_that_cannot_be_read_can_be_tried_again(frontend):
    frontend.page.route("**/attention_pack/status", lambda route: route.fulfill(body="not JSON"), times=1)
    panel = frontend.open_panel()
    expect(panel).to_contain_text("Could not check the backends")
    panel.get_by_role("button", name="Try again").click()
    expect(panel).to_contain_text("backends work here")


def test_it_shows_the_other_gpus(frontend):
    def with_a_second_card(status):
        card = dataclasses.asdict(gpu.named("gfx1030")) | {"name": "AMD Radeon RX 6800"}
        incident = {"backend": "sdpa", "cause": "wrong", "whole": True, "message": "sdpa returned zeros."}
        status["other_gpus"] = [{**status, "device": "cuda:1", "gpu": card, "set_aside": [incident]}]

    frontend.alter_status(with_a_second_card)
    panel = frontend.open_panel()
    for words in ("GPU cuda:1", "RX 6800", "1 set aside", "sdpa returned zeros."):
        expect(panel).to_contain_text(words)
