import json
import threading
import time
import types

import pytest
import torch

import sandbox.comfyui  # noqa: F401
from attention_pack.attention_backends.adapters.bases.bundled import Quantised
from attention_pack.attention_backends.registry import BACKENDS
from attention_pack.nodes.benchmark import AttentionPackBenchmark
from attention_pack.nodes.benchmarking import benchmark_model
from attention_pack.nodes.patching.forward_pass.selection import Selection
from attention_pack.nodes.patching.models.patch import patch_model
from attention_pack.system.errors import UserError
from sandbox.comfy_server import PromptError
from sandbox.faults import misbehaving
from sandbox.full_models import FULL_MODELS
from sandbox.locations import ROOT
from sandbox.prompts import relative_error, sampling_prompt
from sandbox.random_models import build
from sandbox.tiny_models import CALLS_PER_EVALUATION, sample, tiny

import comfy.model_management
import folder_paths
from comfy_execution.graph_utils import ExecutionBlocker

WORKFLOW = json.loads((ROOT / "example_workflows" / "api" / "benchmark.json").read_text())
INPUTS = WORKFLOW["1"]["inputs"]


@pytest.fixture(autouse=True)
def output(tmp_path, monkeypatch):
    monkeypatch.setattr(folder_paths, "output_directory", str(tmp_path))
    return tmp_path


def benchmark(built=None, **inputs):
    """The node's outputs, its report, and the first case's rows by backend."""
    if built:
        connected = {name: getattr(built, name) for name in ("model", "positive", "negative", "latent")}
        inputs = {**connected, "steps": 2, "cfg": 2.0, **inputs}
    with torch.inference_mode():
        result = AttentionPackBenchmark.execute(**{**INPUTS, **inputs})
    (report,) = result.ui["attention_pack_benchmark"]
    return result.args, report, {row["backend"]: row for row in report["cases"][0]["rows"]}


def test_the_workflow_holds_the_nodes_defaults():
    widgets = [each for each in AttentionPackBenchmark.define_schema().inputs if not each.optional]
    assert {each.id: each.options[0] if each.default is None else each.default for each in widgets} == INPUTS


@pytest.mark.parametrize("kind", ["unet", "wan"])
@pytest.mark.slow
def test_a_model_is_sampled_once_per_backend(kind, output):
    built = tiny(kind)
    (winner, sheet, markdown), report, rows = benchmark(built, backends="sage_triton flash_ck", vae=built.vae)

    latents = [sample(built, patch_model(built.model, Selection(name))) for name in ("sage_triton", "sdpa")]
    sage = rows["sage_triton"]
    assert set(rows) == {"sdpa", "comfyui", "sage_triton"}
    assert list(report["unavailable"]) == ["flash_ck"]
    assert sage["error"] == pytest.approx(relative_error(*latents))
    assert sage["error"] > rows["sdpa"]["error"] == 0
    assert (sage["ran"], sage["fallbacks"]) == (["sage_triton"], 0)
    assert 0 < sage["attention_share"] <= 1
    assert sage["speedup"] == pytest.approx(rows["sdpa"]["seconds"] / sage["seconds"])
    assert winner == report["winner"] != "comfyui"
    assert (sheet.shape[0], sheet.shape[3]) == (1, 3)
    assert "optimized_attention_override" not in built.model.model_options["transformer_options"]

    saved_json, saved_markdown = (output / file["subfolder"] / file["filename"] for file in report.pop("files"))
    ahead = rows["comfyui"]["seconds"] <= rows[winner]["seconds"]
    assert ("No selector beats the model as it is connected." in report.pop("remarks")) == ahead
    assert report.pop("captures") is None
    assert json.loads(saved_json.read_text("utf-8")) == report
    assert saved_markdown.read_text("utf-8") == markdown
    assert f"- torch: {torch.__version__}" in markdown


def out_of_memory(_):
    raise torch.OutOfMemoryError("CUDA out of memory")


@pytest.mark.parametrize(
    ("fault", "status"), [(out_of_memory, "out of memory"), ("raises", "failed"), ("noise", "wrong")]
)
def test_a_bad_backend_costs_its_own_row(fault, status):
    built = tiny("flux")
    model = misbehaving(built.model, "fa2_triton", fault)
    (winner, sheet, _), _, rows = benchmark(built, model=model, backends="fa2_triton sdpa_math")
    assert (rows["fa2_triton"]["status"], rows["fa2_triton"]["rank"]) == (status, None)
    assert rows["sdpa_math"]["status"] == "ok"
    assert winner in ("sdpa", "sdpa_math")
    assert isinstance(sheet, ExecutionBlocker)


def test_fallbacks_are_counted_and_a_backend_that_never_ran_is_not_timed(monkeypatch):
    monkeypatch.setattr(BACKENDS["sdpa_math"], "refusals", lambda call: ["it is short"] * (call.key.shape[2] == 7))
    monkeypatch.setattr(BACKENDS["fa2_triton"], "refusals", lambda call: ["it takes nothing"])
    _, _, rows = benchmark(tiny("unet"), backends="sdpa_math fa2_triton", negative=None)
    assert (rows["sdpa_math"]["status"], rows["sdpa_math"]["fallbacks"]) == ("ok", CALLS_PER_EVALUATION["unet"])
    assert (rows["fa2_triton"]["status"], rows["fa2_triton"]["seconds"]) == ("unsupported", None)
    assert "it takes nothing" in rows["fa2_triton"]["detail"]


@pytest.mark.parametrize("backend", ["sage_triton", "sparse_triton"])
@pytest.mark.parametrize("few_keys", [7, 10**6], ids=["the prompt's calls", "every call"])
def test_calls_that_are_handed_over_are_no_fallbacks(monkeypatch, backend, few_keys):
    handover = "fa2_triton", "runs calls with so few keys unquantised"
    monkeypatch.setattr(Quantised, "hands_over", lambda _, call: handover if call.key.shape[2] <= few_keys else None)
    row = benchmark(tiny("unet"), backends=backend, negative=None)[2][backend]
    assert (row["status"], row["fallbacks"]) == ("ok", 0)
    assert set(row["ran"]) == ({"fa2_triton", "sage_triton"} if few_keys == 7 else {"fa2_triton"})


def test_a_call_that_is_handed_over_and_then_refused_is_a_fallback(monkeypatch):
    handover = "fa2_triton", "runs calls with so few keys unquantised"
    monkeypatch.setattr(Quantised, "hands_over", lambda _, call: handover if call.key.shape[2] == 7 else None)
    monkeypatch.setattr(BACKENDS["fa2_triton"], "refusals", lambda call: ["it takes nothing"])
    row = benchmark(tiny("unet"), backends="sage_triton", negative=None)[2]["sage_triton"]
    assert (row["status"], row["fallbacks"]) == ("ok", CALLS_PER_EVALUATION["unet"])


def test_warm_up_is_kept_apart(monkeypatch):
    now, delays = [0.0], iter([50.0])

    def slow_at_first(out):
        now[0] += next(delays, 1.0)
        return out

    def clock():
        now[0] += 1e-6
        return now[0]

    monkeypatch.setattr("attention_pack.nodes.benchmarking.step_clock.perf_counter", clock)
    built = tiny("flux")
    _, _, rows = benchmark(built, model=misbehaving(built.model, "sdpa", slow_at_first), backends="sdpa", steps=3)
    assert rows["sdpa"]["seconds"] == pytest.approx(CALLS_PER_EVALUATION["flux"], abs=0.01)
    assert rows["sdpa"]["warmup_seconds"] == pytest.approx(49, abs=0.01)


def test_cancel_stops_the_sampling(output):
    calls = []

    def press_cancel(out):
        calls.append(out)
        comfy.model_management.interrupt_current_processing()
        return out

    built = tiny("flux")
    with pytest.raises(comfy.model_management.InterruptProcessingException):
        benchmark(built, model=misbehaving(built.model, "sdpa_math", press_cancel), backends="sdpa_math")
    assert len(calls) <= CALLS_PER_EVALUATION["flux"]
    assert list(output.iterdir()) == []


@pytest.mark.parametrize("execution_id", ["7", "3:7", "9"])
def test_the_workflow_that_images_embed_gets_this_runs_chart(execution_id, monkeypatch):
    outer, inner = ({"id": 7, "properties": {"attention_pack_benchmark": "old"}} for _ in range(2))
    workflow = {"nodes": [outer, {"id": 3, "type": "a"}], "definitions": {"subgraphs": [{"id": "a", "nodes": [inner]}]}}
    hidden = types.SimpleNamespace(unique_id=execution_id, extra_pnginfo={"workflow": workflow})
    monkeypatch.setattr(AttentionPackBenchmark, "hidden", hidden)
    _, report, _ = benchmark(tiny("flux"), backends="sdpa")
    charts = [node["properties"]["attention_pack_benchmark"] for node in (outer, inner)]
    assert charts == [report if execution_id == place else "old" for place in ("7", "3:7")]


def test_a_package_that_fails_on_import_names_nobody_in_the_files_or_the_embedded_workflow(output, monkeypatch):
    (output / "flash_attn.py").write_text(r"raise ImportError(r'DLL load failed: C:\Users\Qzxvjkwq\venv\flash.pyd')")
    monkeypatch.syspath_prepend(output)
    workflow = {"nodes": [{"id": 7, "properties": {}}]}
    hidden = types.SimpleNamespace(unique_id="7", extra_pnginfo={"workflow": workflow})
    monkeypatch.setattr(AttentionPackBenchmark, "hidden", hidden)
    _, report, _ = benchmark(tiny("flux"), backends="sdpa flash_attn")
    saved = [(output / file["subfolder"] / file["filename"]).read_text("utf-8") for file in report["files"]]
    texts = [*saved, json.dumps(workflow)]
    assert [("flash.pyd" in text, "Qzxvjkwq" in text) for text in texts] == [(True, False)] * 3


def test_a_wrong_vae_and_an_unwritable_folder_cost_no_results(output):
    class OtherVae:
        def decode(self, latent):
            raise RuntimeError("expected 4 channels")

    (output / "attention_pack").touch()
    (winner, sheet, markdown), report, _ = benchmark(tiny("flux"), backends="sdpa", vae=OtherVae())
    assert (winner, type(sheet), report["files"]) == ("sdpa", ExecutionBlocker, [])
    assert "expected 4 channels" in markdown
    assert "not saved" in markdown


def test_a_model_that_bypasses_the_override_is_named():
    built = tiny("flux")
    model = built.model.clone()
    model.set_model_unet_function_wrapper(lambda _, arguments: arguments["input"])
    with pytest.raises(benchmark_model.NoAttention):
        benchmark(built, model=model)


@pytest.mark.parametrize(
    ("inputs", "words"),
    [
        ({"positive": None, "latent": None}, "also connect positive and latent"),
        ({"capture": "a/"}, "Both a model and a capture"),
        ({"backends": "sage"}, "no backend 'sage'"),
    ],
)
def test_bad_inputs_are_explained(inputs, words):
    with pytest.raises(UserError, match=words):
        benchmark(tiny("flux"), **inputs)


def test_the_workflow_runs_on_a_server_with_a_progress_bar(comfy_server):
    result = comfy_server.run(WORKFLOW)
    (report,) = result.outputs["1"]["attention_pack_benchmark"]
    assert [case["name"] for case in report["cases"]] == ["sd15", "sdxl", "flux"]
    for case in report["cases"]:
        assert {"fa2_triton", "sage_triton"} <= {row["backend"] for row in case["rows"] if row["status"] == "ok"}
    values = [event["value"] / event["max"] for event in result.of("progress")]
    assert values == sorted(values)
    assert len(values) > 3
    assert values[-1] == 1
    assert report["winner"] in result.outputs["1"]["text"][0]


def test_the_winner_drives_the_selector_on_a_server(comfy_server):
    prompt = sampling_prompt("unet", {"backend": ["benchmark", 0]})
    links = {name: ["model", slot] for slot, name in enumerate(("model", "positive", "negative", "latent", "vae"))}
    inputs = {**INPUTS, **links, "backends": "sdpa_math", "steps": 2}
    prompt["benchmark"] = {"class_type": "AttentionPackBenchmark", "inputs": inputs}
    prompt["sheet"] = {"class_type": "PreviewImage", "inputs": {"images": ["benchmark", 1]}}
    result = comfy_server.run(prompt)
    winner = result.outputs["benchmark"]["attention_pack_benchmark"][0]["winner"]
    assert [list(event["calls"]) for event in result.of("attention_pack.ran")] == [[winner]]
    assert len(result.outputs["sheet"]["images"]) == 1


def test_cancel_ends_a_long_run_on_a_server(comfy_server):
    def press_cancel():
        while not comfy_server.get("/queue")["queue_running"]:
            time.sleep(0.1)
        time.sleep(1)
        comfy_server.post("/interrupt", {})

    threading.Thread(target=press_cancel, daemon=True).start()
    with pytest.raises(PromptError, match="execution_interrupted"):
        comfy_server.run({"1": {**WORKFLOW["1"], "inputs": {**INPUTS, "seconds": 60}}})


@pytest.mark.gpu
def test_the_workflow_on_the_gpu():
    (_, _, markdown), report, _ = benchmark(seconds=0.05)
    print(markdown)
    for case in report["cases"]:
        rows = {row["backend"]: row for row in case["rows"]}
        assert all(row["status"] in ("ok", "unsupported") for row in rows.values()), markdown
        assert all(rows[name]["peak_bytes"] > 0 for name in ("sdpa", "fa2_triton", "sage_triton"))


@pytest.mark.gpu
def test_a_full_size_model_on_the_gpu():
    wan = FULL_MODELS["wan"]
    built = build(wan.recipe, wan.dtype)
    (_, _, markdown), _, rows = benchmark(built, backends="sage_triton", negative=None)
    print(markdown)
    assert "sage_triton" in rows["sage_triton"]["ran"], markdown
    for row in rows.values():
        assert row["status"] == "ok", markdown
        assert not row["fallbacks"]
        assert 0 < row["attention_share"] < 1
        assert row["peak_bytes"] > 2**30


def test_deleting_a_reports_files_makes_the_next_run_measure_again(output):
    before = AttentionPackBenchmark.fingerprint_inputs()
    benchmark(tiny("flux"), backends="sdpa")
    assert AttentionPackBenchmark.fingerprint_inputs() == before
    next(output.rglob("*.md")).unlink()
    assert AttentionPackBenchmark.fingerprint_inputs() != before
