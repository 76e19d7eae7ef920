import json
import time
import urllib.error

import pytest

from attention_pack.attention_backends.names import BACKEND_NAMES
from sandbox.comfy_server import start_server
from sandbox.prompts import sampling_prompt


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """Not the shared one, since tuning changes what auto picks."""
    with start_server(tmp_path_factory.mktemp("comfyui")) as started:
        yield started


def refusal(call, *args):
    with pytest.raises(urllib.error.HTTPError) as caught:
        call(*args)
    return caught.value.code, caught.value.read().decode()


def wait_until(condition):
    deadline = time.monotonic() + 300
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.1)


def tuner_state(server):
    return server.get("/attention_pack/tune")["state"]


def test_status_lists_every_backend_with_a_reason_for_each_that_cannot_run(server):
    status = server.get("/attention_pack/status")
    assert status == server.get("/api/attention_pack/status")
    assert set(status) == {"gpu", "software", "backends", "set_aside", "tuning"}
    assert status["gpu"]["vendor"] == "none"
    backends = {backend["name"]: backend for backend in status["backends"]}
    assert list(backends) == list(BACKEND_NAMES)
    assert backends["sdpa"]["available"]
    assert not backends["flash_ck"]["available"]
    assert all(backend["available"] != bool(backend["reason"]) for backend in backends.values())


def test_restore_brings_back_the_named_backend_alone(server):
    server.run(sampling_prompt("flux", {"backend": "sdpa_flash"}, fault={"backend": "sdpa_flash", "fault": "zeros"}))
    assert server.post("/attention_pack/backends/fa2_triton/restore", {}) == {"restored": 0}
    assert [each["backend"] for each in server.get("/attention_pack/status")["set_aside"]] == ["sdpa_flash"]
    assert server.post("/attention_pack/backends/sdpa_flash/restore", {}) == {"restored": 1}
    assert server.get("/attention_pack/status")["set_aside"] == []


@pytest.mark.parametrize("name", ["sage", "..%2Fnotes.txt", "C:%5Cnotes.txt", "sdpa%20--all", "%3Cb%3E"])
def test_restore_takes_a_backend_s_name_and_nothing_else(server, name):
    code, body = refusal(server.post, f"/attention_pack/backends/{name}/restore", {})
    assert code == 404
    assert json.loads(body) == {"error": f"There is no such backend. Choose one of: {', '.join(BACKEND_NAMES)}."}


@pytest.mark.parametrize(
    ("node", "inputs", "words"),
    [
        ("Selector", {"backend": "sdpa", "cross_backend": "same", "max_error": 0.1, "density": 0}, None),
        ("Selector", {"backend": "sage"}, "There is no backend 'sage'"),
        ("Selector", {"start_step": 3, "end_step": 2}, "cover no step"),
        ("Selector", {"start_step": 3, "end_step": None}, None),
        ("Selector", {"block_m": 64, "block_n": 0, "warps": 4, "stages": 1, "waves_per_eu": 0}, "also needs block_n"),
        ("Selector", {"block_m": 64, "block_n": None, "warps": 4, "stages": 1, "waves_per_eu": 0}, None),
        ("Selector", {"backend": ["1", 0], "start_step": "x", "end_step": {}}, None),
        ("VAESelector", {"backend": "sage_triton"}, "not at full precision"),
        ("Benchmark", {"capture": "none", "shapes": "flex"}, "flex"),
        ("Benchmark", {"capture": "none", "shapes": "flex", "model": None, "positive": None, "latent": None}, None),
        ("Benchmark", {"capture": "none", "model": None}, "also connect positive and latent"),
        ("Benchmark", {"backends": "-sdpa"}, "cannot be left out"),
        ("Capture", {"name": "a/b"}, "cannot name a capture"),
        ("Capture", {"name": "mine", "calls": "distinct", "steps": "6-4"}, "rising ranges"),
    ],
)
def test_check_names_what_a_run_would_stop_at_and_guesses_no_linked_value(server, node, inputs, words):
    problem = server.post(f"/attention_pack/check/AttentionPack{node}", inputs)["problem"]
    assert words in problem if words else problem is None


@pytest.mark.parametrize(
    ("node", "body", "code"),
    [("KSampler", {}, 404), ("AttentionPackCapture", [1], 400), ("AttentionPackCapture", {"name": "x" * 2**16}, 413)],
)
def test_check_refuses_what_is_not_a_node_s_inputs(server, node, body, code):
    assert refusal(server.post, f"/attention_pack/check/{node}", body)[0] == code


@pytest.mark.parametrize("route", ["backends/sdpa/restore", "tune/start", "tune/cancel"])
def test_following_a_link_changes_nothing(server, route):
    assert refusal(server.get, f"/attention_pack/{route}")[0] in (404, 405)


def test_the_tuner_takes_no_options_from_the_browser(server, tmp_path):
    options = {"budget": 1, "export": str(tmp_path / "config.toml"), "capture": str(tmp_path / "missing")}
    started = server.post("/attention_pack/tune/start?budget=1", options)
    assert (started["state"], started["budget"]) == ("running", 120)
    server.post("/attention_pack/tune/cancel", {})
    wait_until(lambda: tuner_state(server) != "running")
    assert tuner_state(server) == "cancelled"
    assert list(tmp_path.iterdir()) == []


def test_the_tuner_and_a_workflow_never_share_the_gpu(server):
    assert server.post("/attention_pack/tune/start", {})["state"] == "running"
    server.post("/prompt", {"prompt": sampling_prompt("flux", steps=10_000)})
    wait_until(lambda: tuner_state(server) != "running")
    assert tuner_state(server) == "cancelled"
    assert server.get("/attention_pack/tune")["message"].startswith("A workflow was queued")

    code, body = refusal(server.post, "/attention_pack/tune/start", {})
    assert code == 409
    assert "Tune when the queue is empty" in body
    assert tuner_state(server) == "cancelled"
    server.post("/interrupt", {})
    wait_until(lambda: not server.get("/queue")["queue_running"])
