"""The always-on setting: in this process, and on a real server."""

import contextlib
import json

import pytest
import torch

from attention_pack.nodes import AttentionPackExtension
from attention_pack.nodes.patching.forward_pass.calls import HOOK
from attention_pack.nodes.patching.forward_pass.evaluation import OTHER_NODE
from attention_pack.nodes.patching.models import always_on
from attention_pack.nodes.settings import always_on_setting
from sandbox.coroutines import run_in_thread
from sandbox.faults import misbehaving
from sandbox.prompts import latent_of, relative_error, whole_prompt
from sandbox.tiny_models import sample, tiny
from support.selecting import Selected, under_always_on, unpatched

import comfy.model_management
import comfy.sampler_helpers
import comfy.sd
import folder_paths
from comfy.ldm.modules import attention

CLOSE = 5e-3
RAN = "attention_pack.always_on"


def sampled_under(backend, model=None, **options):
    reports = []
    with under_always_on(backend, reports):
        latent = sample(tiny("flux"), model, **options)
    return latent, [report["calls"] for report in reports]


def test_a_model_with_no_node_gets_the_backend_and_afterwards_comfyui_is_as_it_was():
    before = unpatched("flux"), comfy.sampler_helpers.prepare_model_patcher, comfy.sd.CLIP.encode_from_tokens
    latent, calls = sampled_under("fa2_triton")
    assert calls == [{"fa2_triton": 4}]
    assert 0 < relative_error(latent, before[0]) < CLOSE
    assert torch.equal(sample(tiny("flux")), before[0])
    assert (comfy.sampler_helpers.prepare_model_patcher, comfy.sd.CLIP.encode_from_tokens) == before[1:]
    assert (tiny("flux").model.model_options, tiny("flux").model.wrappers) == ({"transformer_options": {}}, {})


def test_it_is_under_the_guard():
    latent, [calls] = sampled_under("sdpa", misbehaving(tiny("flux").model, "sdpa", "nan", from_step=1))
    assert (calls["sdpa"], sum(calls.values())) == (2, 4)
    assert relative_error(latent, unpatched("flux")) < CLOSE


def test_a_selector_wins_on_the_steps_that_it_covers():
    selected = Selected(tiny("flux").model, "sdpa_math", start_step=1)
    assert sampled_under("sdpa", selected.model, steps=3)[1] == [{"sdpa": 2}]
    assert selected.reports[0]["calls"] == {"sdpa_math": 4}


def test_another_packs_choice_wins_whether_by_override_or_by_replacing_the_function(monkeypatch):
    def theirs(*args, **kwargs):
        return attention.attention_pytorch(*args, **kwargs) / 2

    model = tiny("flux").model.clone()
    model.model_options["transformer_options"][HOOK] = lambda _, *args, **kwargs: theirs(*args, **kwargs)
    expected = sample(tiny("flux"), model)
    by_override = sampled_under("sdpa_math", model)
    monkeypatch.setattr("comfy.ldm.flux.math.optimized_attention", attention.wrap_attn(theirs))
    for latent, calls in (by_override, sampled_under("sdpa_math")):
        assert calls == [{OTHER_NODE: 4}]
        assert torch.equal(latent, expected)


def test_the_benchmark_and_training_are_left_alone(monkeypatch):
    with always_on.suspended():
        assert sampled_under("sdpa")[1] == []
    monkeypatch.setattr(comfy.model_management, "in_training", True)
    assert sampled_under("sdpa")[1] == []


@pytest.mark.parametrize(
    ("variable", "stored", "backend", "problem"),
    [
        ("", None, None, None),
        ("", b'{"AttentionPack.AlwaysOn": "sdpa"}', "sdpa", None),
        ("", json.dumps({always_on_setting.SETTING_ID: "sdpa"}, indent=1).encode("utf-16"), "sdpa", None),
        ("", b'{"AttentionPack.AlwaysOn": ["sdpa"]}', None, "names no backend"),
        ("", b'{"AttentionPack.Al', None, "cannot be read"),
        ("", b"[]", None, None),
        (' "Auto" ', b'{"AttentionPack.AlwaysOn": "sdpa"}', "auto", None),
        ("off", b'{"AttentionPack.AlwaysOn": "sdpa"}', None, None),
        ("sage_trition", None, None, "Did you mean 'sage_triton'?"),
    ],
)
def test_the_variable_comes_before_the_stored_setting(variable, stored, backend, problem, tmp_path, monkeypatch):
    monkeypatch.setenv(always_on_setting.VARIABLE, variable)
    monkeypatch.setattr(folder_paths, "user_directory", str(tmp_path))
    if stored:
        (tmp_path / "default").mkdir()
        (tmp_path / "default" / "comfy.settings.json").write_bytes(stored)
    found = always_on_setting.read()
    assert (found.backend, bool(found.locked)) == (backend, bool(variable))
    assert problem in found.problem if problem else found.problem is None


@pytest.mark.parametrize("function", ["attention_pytorch", "attention_sage"])
def test_it_warns_where_auto_would_replace_the_int8_of_a_launch_flag(function, monkeypatch, caplog):
    monkeypatch.setattr(attention, "optimized_attention", getattr(attention, function))
    monkeypatch.setenv(always_on_setting.VARIABLE, "auto")
    quantized = function == "attention_sage"
    assert always_on_setting.describe()["quantized_by"] == (function if quantized else None)
    assert always_on_setting.begin_workflow() == "auto"
    assert ("Choose auto_quantized" in caplog.text) == quantized


def test_where_comfyui_is_a_library_the_variable_applies_on_loading(monkeypatch, caplog):
    monkeypatch.setenv(always_on_setting.VARIABLE, "sdpa_math")
    with contextlib.ExitStack() as hooks, caplog.at_level("INFO"):
        monkeypatch.setattr(always_on_setting, "_hooks", hooks)
        run_in_thread(AttentionPackExtension().on_load())
        sample(tiny("flux"))
    assert "Attention Pack: 4 calls on sdpa_math" in caplog.text


def test_on_a_server_each_change_samples_again_with_the_models_kept_and_the_prompt_untouched(comfy_server):
    def run_with(backend, **options):
        comfy_server.post(f"/settings/{always_on_setting.SETTING_ID}", backend)
        return comfy_server.run(whole_prompt(**options))

    def calls_of(result):
        return {part: ran["calls"] for part, ran in result.of(RAN)[-1]["parts"].items()}

    try:
        off = run_with("off")
        on = run_with("sdpa_math")
        assert calls_of(on) == {"text encoder": {"sdpa_math": 2}, "model": {"sdpa_math": 8}, "VAE": {"sdpa_math": 1}}
        assert sorted(on.of("execution_cached")[0]["nodes"]) == ["encoders", "model"]
        assert relative_error(latent_of(on), latent_of(off)) < CLOSE
        prompt_id = on.of("execution_start")[0]["prompt_id"]
        assert comfy_server.get(f"/history/{prompt_id}")[prompt_id]["prompt"][2] == whole_prompt()
        assert comfy_server.get("/attention_pack/always_on")["last_run"] == on.of(RAN)[-1]
        assert not run_with("sdpa_math").of(RAN)

        quantised = calls_of(run_with("sage_triton"))
        assert quantised.pop("model") == {"sage_triton": 8}
        assert not any("sage" in backend for calls in quantised.values() for backend in calls)
        assert "model" not in calls_of(run_with("sdpa_math", selector={"backend": "sdpa"}))
    finally:
        again = run_with("off")
    assert not again.of(RAN)
    assert torch.equal(latent_of(again), latent_of(off))
