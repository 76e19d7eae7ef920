import json
import shutil

import pytest
import torch

import sandbox.comfyui  # noqa: F401
from attention_pack.attention_backends import status
from attention_pack.nodes.benchmark import AttentionPackBenchmark
from attention_pack.nodes.capture import AttentionPackCapture
from attention_pack.nodes.output import capture_files, events
from attention_pack.nodes.patching.forward_pass.selection import Selection
from attention_pack.nodes.patching.models import always_on
from attention_pack.nodes.patching.models.patch import observe, patch_model
from attention_pack.system.errors import UserError
from attention_pack.tools.harness import captures
from sandbox.comfy_server import PromptError
from sandbox.faults import misbehaving
from sandbox.locations import ROOT
from sandbox.prompts import sampling_prompt
from sandbox.tiny_models import sample, tiny

import folder_paths
from comfy_execution.utils import CurrentNodeContext

INPUTS = {"name": "my capture é", "steps": "0", "calls": "distinct", "max_megabytes": 1}


@pytest.fixture(autouse=True)
def root(tmp_path, monkeypatch):
    monkeypatch.setattr(folder_paths, "output_directory", str(tmp_path))
    return tmp_path / "attention_pack" / "captures"


def watched(model, **inputs):
    return AttentionPackCapture.execute(model, **{**INPUTS, **inputs}).args[0]


def names(root):
    return sorted(path.stem for path in root.glob("*/*"))


def test_the_chosen_calls_are_saved_as_they_were_and_sampling_is_unchanged(root):
    built, seen = tiny("unet"), {}

    def remember(call, proceed):
        seen.setdefault((call.step, call.index), call.call)
        return proceed()

    model = observe(built.model, remember)
    latent = sample(built, watched(model, steps="1", calls="0, 2 - 3"), steps=3, sampler="heun")

    assert names(root) == ["step01_call000", "step01_call002", "step01_call003"]
    saved = captures.read(root / INPUTS["name"] / "step01_call003.safetensors", seen[1, 3].query.device)
    assert all(torch.equal(ours, theirs) for ours, theirs in zip(saved[:3], seen[1, 3][:3], strict=True))
    assert torch.equal(latent, sample(built, model, steps=3, sampler="heun"))


def test_distinct_takes_each_shape_once_and_a_second_run_replaces_nothing(root):
    built = tiny("unet")
    model = watched(built.model)
    for _ in range(2):
        sample(built, model)
    assert names(root) == ["step00_call000", "step00_call000_2", "step00_call001", "step00_call001_2"]


@pytest.mark.parametrize(
    ("inputs", "files", "words"),
    [({}, 2, None), ({"steps": "5"}, 0, "has 2 steps"), ({"calls": "9"}, 0, "no such call")],
)
def test_the_node_hears_what_each_run_saved_or_why_it_saved_nothing(inputs, files, words, monkeypatch):
    sent = []
    monkeypatch.setattr(events, "send", lambda _, result: sent.append(result))
    model = watched(tiny("unet").model, **inputs)
    for _ in range(2):
        sample(tiny("unet"), model)
    assert [len(result["files"]) for result in sent] == [files, files]
    assert words in sent[1]["problem"] if words else sent[1]["problem"] is None


def test_saving_renews_the_benchmarks_result_and_only_deleting_renews_the_captures(root):
    def fingerprints():
        replay = AttentionPackBenchmark.fingerprint_inputs(capture=f"{INPUTS['name']}/")
        return AttentionPackCapture.fingerprint_inputs(**INPUTS), replay

    model, seen = watched(tiny("unet").model), []
    for _ in range(2):
        sample(tiny("unet"), model)
        seen.append(fingerprints())
    assert seen[0][0] == seen[1][0]
    assert seen[0][1] != seen[1][1] == fingerprints()[1]
    shutil.rmtree(root)
    assert seen[1][0] != fingerprints()[0] == fingerprints()[0]


def test_bringing_a_backend_back_renews_the_benchmarks_result(device):
    built = tiny("flux")
    sample(built, patch_model(misbehaving(built.model, "sdpa", "zeros"), Selection("sdpa")))
    set_aside = AttentionPackBenchmark.fingerprint_inputs()
    status.restore(device)
    assert AttentionPackBenchmark.fingerprint_inputs() != set_aside


def test_the_folder_stays_under_its_cap_with_one_warning(root, caplog):
    built = tiny("unet")
    sample(built, watched(built.model, steps="all", calls="all"), steps=12)
    assert 0.95 * 2**20 < sum(path.stat().st_size for path in root.glob("*/*")) <= 2**20
    assert caplog.text.count("Raise max_megabytes") == 1


@pytest.mark.parametrize(
    "inputs",
    [
        {"name": "../models"},
        {"name": "C:\\x"},
        {"name": ""},
        {"name": "\U00020000" * 64},
        {"steps": "5-2"},
        {"steps": ""},
        {"calls": "first"},
    ],
    ids=str,
)
def test_bad_inputs_are_explained(inputs):
    with pytest.raises(UserError, match=r"cannot name a capture|rising ranges"):
        watched(tiny("unet").model, **inputs)


def test_only_listed_captures_can_be_replayed(root):
    (root / "a").mkdir(parents=True)
    for path in (root / "a" / "b.safetensors", root.parent / "c.safetensors"):
        path.touch()
    assert capture_files.listed() == ["a/", "a/b.safetensors"]
    with pytest.raises(UserError, match="no capture"):
        capture_files.resolve("../c.safetensors")


@pytest.mark.parametrize("keep", [True, False])
def test_the_guard_keeps_a_caught_call_on_request(root, keep):
    built, reports = tiny("flux"), []
    model = misbehaving(built.model, "fa2_triton", "zeros")
    sample(built, patch_model(model, Selection("fa2_triton", keep_caught_call=keep), on_report=reports.append))
    assert names(root) == ["fa2_triton"] * keep
    if keep:
        assert "the guard caught fa2_triton" in captures.find(root / "caught")[0].describe()
        assert any("attention_pack/captures/caught/fa2_triton.safetensors" in note for note in reports[0]["notes"])


def test_a_benchmarks_passes_save_each_call_once_and_the_next_benchmark_saves_again(root):
    built = tiny("wan")
    model = watched(built.model)
    for runs, prompt_id in enumerate("ab", 1):
        with CurrentNodeContext(prompt_id, "benchmark"), always_on.suspended():
            for _ in range(3):
                sample(built, model)
        assert len(names(root)) == 2 * runs


def test_a_server_captures_and_its_benchmark_replays(comfy_server):
    prompt = sampling_prompt("wan", {"backend": "sdpa"})
    prompt["capture"] = {"class_type": "AttentionPackCapture", "inputs": {"model": ["selector", 0], **INPUTS}}
    prompt["sampler"]["inputs"]["model"] = ["capture", 0]
    comfy_server.run(prompt)

    replay = json.loads((ROOT / "example_workflows" / "api" / "benchmark.json").read_text())
    replay["1"]["inputs"] |= {"capture": f"{INPUTS['name']}/", "backends": "sage_triton", "seconds": 0.01}
    (report,) = comfy_server.run(replay).outputs["1"]["attention_pack_benchmark"]
    assert [(case["name"], case["shape"]["keys"]) for case in report["cases"]] == [
        ("step00_call000", 32),
        ("step00_call001", 7),
    ]
    assert all(row["status"] == "ok" for case in report["cases"] for row in case["rows"])

    file = next((comfy_server.base / "output").rglob("step00_call000.safetensors"))
    file.write_bytes(file.read_bytes()[:-10])
    replay["1"]["inputs"]["seed"] = 1
    with pytest.raises(PromptError, match="is cut short"):
        comfy_server.run(replay)
