"""What a real server keeps of a run: for the page, and in saved images."""

import json
import random

import pytest
from PIL import Image

from attention_pack.nodes.settings import always_on_setting
from sandbox.comfy_server import TINY_CHECKPOINT, PromptError, start_server
from sandbox.prompts import own_sampler_prompt, sampling_prompt, whole_prompt

RESULTS = "attention_pack.results"
OWN_SAMPLER = own_sampler_prompt()


@pytest.fixture
def turn(comfy_server):
    yield lambda backend: comfy_server.post(f"/settings/{always_on_setting.SETTING_ID}", backend)
    comfy_server.post(f"/settings/{always_on_setting.SETTING_ID}", "off")


def saved_text(server, prompt, **extra_data):
    """The text keys of the image that the prompt saves."""
    name = f"image{random.getrandbits(64)}"
    prompt["image"] = {"class_type": "SaveImage", "inputs": {"images": ["decode", 0], "filename_prefix": name}}
    [file] = server.run(prompt, extra_data).outputs["image"]["images"]
    with Image.open(server.base / "output" / file["filename"]) as image:
        return {key: json.loads(text) for key, text in image.text.items()}


def test_the_panels_last_run_is_the_last_workflow_whatever_that_reached(comfy_server, turn):
    def last_run(prompt):
        comfy_server.run(prompt)
        run = comfy_server.get("/attention_pack/always_on")["last_run"]
        return run and {name: (part["calls"], part["cached"]) for name, part in run["parts"].items()}

    turn("fa2_triton")
    assert last_run(OWN_SAMPLER) == {"OwnSampler": ({"fa2_triton": 4}, False)}
    assert "of this node's work" in comfy_server.log()
    assert last_run(OWN_SAMPLER) == {"OwnSampler": ({"fa2_triton": 4}, True)}
    empty = {"class_type": "EmptyLatentImage", "inputs": {"width": 16, "height": 16, "batch_size": 1}}
    assert last_run({**OWN_SAMPLER, "sampler": empty}) == {}
    turn("off")
    assert last_run(OWN_SAMPLER) is None


def test_a_saved_image_records_what_made_it_beside_the_workflow_also_from_the_cache(comfy_server, turn):
    assert list(saved_text(comfy_server, whole_prompt())) == ["prompt"]
    turn("sdpa_math")
    prompt = whole_prompt({"backend": "sdpa", "start_step": 1})
    prompt["other"] = {**prompt["sampler"], "inputs": {**prompt["sampler"]["inputs"], "seed": 5}}
    prompt["show"]["inputs"]["samples"] = ["other", 0]
    record = saved_text(comfy_server, prompt)["attention_pack"]
    assert (record["version"], record["always_on"]) == (1, "sdpa_math")
    assert [tuple(each.values()) for each in record["ran"]] == [
        ("decode", "VAE", None, {"backend": "sdpa_math"}, {"sdpa_math": 1}),
        ("sampler", "model", "selector", {"backend": "sdpa", "start_step": 1, "max_error": 0.17}, {"sdpa": 4}),
        ("sampler", "model", None, {"backend": "sdpa_math"}, {"sdpa_math": 4}),
        ("text", "text encoder", None, {"backend": "sdpa_math"}, {"sdpa_math": 2}),
    ]
    again = saved_text(comfy_server, prompt, extra_pnginfo={"workflow": {"nodes": []}})
    assert (again["attention_pack"], again["workflow"]) == (record, {"nodes": []})


def test_the_demos_checkpoint_takes_the_selectors_of_a_text_encoder_and_a_vae(comfy_server):
    prompt = whole_prompt()
    prompt["encoders"] = {"class_type": "CheckpointLoaderSimple", "inputs": {"ckpt_name": TINY_CHECKPOINT}}
    for name, kind, slot, user in (("clip", "TextEncoder", 1, "text"), ("vae", "VAE", 2, "decode")):
        inputs = {name: ["encoders", slot], "backend": "sdpa_math"}
        prompt[name] = {"class_type": f"AttentionPack{kind}Selector", "inputs": inputs}
        prompt[user]["inputs"][name] = [name, 0]
    shown = comfy_server.run(prompt).of(RESULTS)[-1]["nodes"]
    assert {name: each["value"]["calls"] for name, each in shown.items()} == {
        "clip": {"sdpa_math": 2},
        "vae": {"sdpa_math": 1},
    }


def test_any_series_of_runs_gets_the_results_of_its_own_inputs_and_no_metadata_where_that_is_off(tmp_path):
    chance, made = random.Random(0), set()
    with start_server(tmp_path, flags=["--cache-lru", "100", "--disable-metadata"]) as server:
        for _ in range(16):
            inputs = backend, steps = chance.choice(["sdpa", "sdpa_math", "flash_ck"]), chance.choice([1, 2])
            prompt = sampling_prompt("flux", {"backend": backend, "strict": True}, steps=steps)
            if backend == "flash_ck":
                with pytest.raises(PromptError):
                    server.run(prompt)
                continue
            told = server.run(prompt).of(RESULTS)[-1]
            assert told == server.get(f"/attention_pack/results/{told['prompt_id']}")
            [(owner, result)] = told["nodes"].items()
            assert (owner, result["made_by"], result["cached"]) == ("selector", ["sampler"], inputs in made)
            assert (result["value"]["calls"], told["ended"]) == ({backend: 2 * steps}, True)
            made.add(inputs)
        assert len(made) > 2
        assert saved_text(server, whole_prompt({"backend": "sdpa"})) == {}
        assert server.get("/attention_pack/results/unknown")["ended"]
