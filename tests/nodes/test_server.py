"""model → selector → KSampler on a real ComfyUI server, through /prompt."""

import pytest

from sandbox.comfy_server import PromptError, start_server
from sandbox.prompts import latent_of, relative_error, sampling_prompt

pytestmark = pytest.mark.slow

RAN, GUARD = "attention_pack.ran", "attention_pack.guard"
CALLS = {"unet": 8, "flux": 4, "wan": 4}  # in two steps
TOLERANCE = {"fa2_triton": 5e-3, "sage_triton": 3e-2}


@pytest.mark.parametrize("kind", CALLS)
def test_the_kernels_give_the_unpatched_latent(comfy_server, kind):
    unpatched = latent_of(comfy_server.run(sampling_prompt(kind)))
    for backend, tolerance in TOLERANCE.items():
        result = comfy_server.run(sampling_prompt(kind, {"backend": backend, "strict": True}))
        [report] = result.of(RAN)
        assert (report["node_id"], report["calls"], report["notes"]) == ("selector", {backend: CALLS[kind]}, [])
        assert report["prompt_id"] == result.of("execution_start")[0]["prompt_id"]
        assert 0 < relative_error(latent_of(result), unpatched) < tolerance
        assert not result.of(GUARD)
        assert f"Attention Pack: {CALLS[kind]} calls on {backend}" in comfy_server.log()


def test_a_copy_of_a_selector_gets_its_own_report(comfy_server):
    prompt = sampling_prompt("flux", {"backend": "sdpa"})
    comfy_server.run(prompt)
    prompt["copy"] = prompt.pop("selector")
    prompt["sampler"]["inputs"] |= {"model": ["copy", 0], "seed": 1}
    assert [report["node_id"] for report in comfy_server.run(prompt).of(RAN)] == ["copy"]


def test_a_backend_that_cannot_run_falls_back_and_says_why_or_stops(comfy_server):
    [report] = comfy_server.run(sampling_prompt("flux", {"backend": "flash_ck"})).of(RAN)
    assert sum(report["calls"].values()) == CALLS["flux"]
    assert "flash_ck" not in report["calls"]
    assert report["notes"][0].startswith("flash_ck falls back to")
    with pytest.raises(PromptError, match=r"flash_ck cannot run this call.*turn strict off"):
        comfy_server.run(sampling_prompt("flux", {"backend": "flash_ck", "strict": True}))


@pytest.mark.parametrize(
    ("inputs", "words"),
    [
        ({"start_step": 4, "end_step": 4}, "cover no step"),
        ({"block_m": 32}, "also needs block_n, warps, stages"),
        ({"block_m": 48, "block_n": 16, "warps": 2, "stages": 1}, "block_m is 48; use one of 16, 32"),
        ({"backend": "sage"}, "not in"),
    ],
)
def test_bad_inputs_stop_before_sampling(comfy_server, inputs, words):
    with pytest.raises(PromptError, match=words):
        comfy_server.run(sampling_prompt("flux", {"backend": "auto", **inputs}))


def test_after_a_backend_kills_the_process_twice_the_next_start_avoids_it(tmp_path):
    deadly = sampling_prompt("flux", {"backend": "fa2_triton"}, fault={"backend": "fa2_triton", "fault": "dies"})
    with start_server(tmp_path) as server:
        clean = latent_of(server.run(sampling_prompt("flux")))
        with pytest.raises(PromptError, match="went away"):
            server.run(deadly)
    with start_server(tmp_path) as server, pytest.raises(PromptError, match="went away"):
        server.run(deadly)  # One death might have been a kill, and earns a second try.

    with start_server(tmp_path) as server:
        result = server.run(deadly)
        [message] = result.of(GUARD)
        assert message["backend"] == "fa2_triton"
        assert "crash" in message["message"]
        assert server.log().count("crash") == 1
        assert "fa2_triton" not in result.of(RAN)[0]["calls"]
        assert relative_error(latent_of(result), clean) < TOLERANCE["fa2_triton"]

        deadly["sampler"]["inputs"]["seed"] = 1
        assert not server.run(deadly).of(GUARD)
        assert server.post("/attention_pack/backends/fa2_triton/restore", {})["restored"]
        restored = server.run(sampling_prompt("flux", {"backend": "fa2_triton"}))
        assert restored.of(RAN)[0]["calls"] == {"fa2_triton": CALLS["flux"]}
