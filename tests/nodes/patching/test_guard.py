"""Real sampling runs with a backend made to misbehave. test_server.py has the one that kills the process."""

import pytest
import torch

from attention_pack.attention_backends import status
from attention_pack.attention_backends.guard import late_reading, watch
from attention_pack.nodes.output import events
from attention_pack.nodes.patching.models import sampling
from attention_pack.nodes.patching.models.patch import observe
from attention_pack.system.errors import UserError
from sandbox.faults import misbehaving
from sandbox.prompts import relative_error
from sandbox.tiny_models import controlled_unet, sample, tiny
from support.selecting import Selected, unpatched

import comfy.model_management
import folder_paths
from comfy.patcher_extension import WrappersMP
from comfy_extras.nodes_easycache import EasyCacheNode, LazyCacheNode

CLOSE = 5e-3
STEPS = 5
CAUSES = {"raises": "a planted failure", "nan": "NaN", "zeros": "zeros", "noise": "wrong values"}


@pytest.fixture
def messages(monkeypatch):
    """What the browser would get."""
    sent = []
    monkeypatch.setattr(events, "send", lambda event, payload: event == events.GUARD and sent.append(payload))
    return sent


@pytest.fixture(params=["inside the wrappers", "around the model"])
def either_place(request, monkeypatch):
    """A compiled model, or one that has no DIFFUSION_MODEL wrappers, is redone from further out."""
    if request.param == "around the model":
        monkeypatch.setattr(sampling, "_diffusion_model", lambda executor, *args, **kwargs: executor(*args, **kwargs))


@pytest.mark.parametrize("backend", [pytest.param("sage_triton", marks=pytest.mark.slow), "sdpa"])
@pytest.mark.parametrize(
    ("kind", "fault", "from_step"),
    [
        ("wan", "raises", 0),
        ("flux", "raises", 3),
        ("unet", "nan", 3),
        ("flux", "nan", 3),  # In fp16, Flux itself turns NaN into numbers.
        ("wan", "zeros", 0),
        ("flux", "zeros", 3),
        ("flux", "noise", 0),
        ("wan", "noise", 3),
    ],
)
def test_the_latent_matches_the_clean_run_and_one_message_names_the_cause(
    backend, kind, fault, from_step, messages, caplog
):
    built = tiny(kind)
    sampled = Selected(misbehaving(built.model, backend, fault, from_step), backend).sample(built, steps=STEPS)

    quantised_steps = backend == "sage_triton" and from_step
    assert relative_error(sampled.latent, unpatched(kind, steps=STEPS)) < CLOSE * (4 if quantised_steps else 1)
    [message] = messages
    assert message["backend"] == backend
    assert message["message"].startswith(backend)
    assert CAUSES[fault] in message["message"]
    assert sampled.notes == [message["message"]]
    assert [record.getMessage() for record in caplog.records if "Attention Pack" in record.getMessage()] == [
        f"Attention Pack: {message['message']}"
    ]
    assert sampled.calls.get(backend, 0) == sum(sampled.calls.values()) * from_step // STEPS


def test_without_the_guard_fp16_flux_would_hide_the_nan():
    built = tiny("flux")
    spoiled = sample(built, observe(built.model, lambda _, proceed: proceed() * torch.nan))
    assert spoiled.isfinite().all()
    assert relative_error(spoiled, unpatched("flux")) > 10 * CLOSE


@pytest.mark.usefixtures("either_place")
def test_a_healthy_run_reads_the_flag_once_per_evaluation(monkeypatch, messages):
    built, reads, saw_trouble = tiny("unet"), [], watch.Watch.saw_trouble
    monkeypatch.setattr(
        watch.Watch, "saw_trouble", lambda each: each.calls and (reads.append(saw_trouble(each)) or reads[-1])
    )
    monkeypatch.setattr(late_reading, "TWO_SHORT_PASSES_SECONDS", 0)
    Selected(built.model, "sdpa").sample(built, steps=3, sampler="heun")
    assert reads == [False] * 5
    assert not messages


@pytest.mark.usefixtures("either_place")
@pytest.mark.parametrize("cache", [EasyCacheNode, LazyCacheNode])
@pytest.mark.parametrize("cache_first", [True, False])
def test_a_redo_does_not_upset_a_cache(cache, cache_first, messages):
    def sampled_with(model):
        def cached(model):
            return cache.execute(model, 0.6, 0.0, 1.0, False).args[0]

        selected = Selected(cached(model) if cache_first else model, "sdpa")
        return selected.sample(built, None if cache_first else cached(selected.model), steps=16)

    built = tiny("wan")
    clean = sampled_with(built.model)
    spoiled = sampled_with(misbehaving(built.model, "sdpa", "nan", from_step=3))
    assert len(messages) == 1
    assert sum(spoiled.calls.values()) == sum(clean.calls.values()) < 16 * 2  # The same steps were skipped.
    assert relative_error(spoiled.latent, clean.latent) < CLOSE


@pytest.mark.parametrize("place", [WrappersMP.APPLY_MODEL, WrappersMP.DIFFUSION_MODEL])
def test_other_wrappers_never_see_the_spoiled_pass(place, messages):
    built, outputs = tiny("wan"), []
    selected = Selected(misbehaving(built.model, "sdpa", "nan", from_step=1), "sdpa")
    model = selected.model.clone()
    model.add_wrapper(place, lambda executor, *args, **kwargs: outputs.append(executor(*args, **kwargs)) or outputs[-1])
    selected.sample(built, model, steps=3)
    assert len(messages) == 1
    assert [bool(out.isfinite().all()) for out in outputs] == [True] * 3


def test_a_wrapper_that_runs_the_model_by_itself_is_guarded_too(messages):
    built = tiny("wan")
    model = misbehaving(built.model, "sdpa", "nan", from_step=1)
    model.add_wrapper(WrappersMP.DIFFUSION_MODEL, lambda executor, *args, **kwargs: executor.original(*args, **kwargs))
    sampled = Selected(model, "sdpa").sample(built)
    assert len(messages) == 1
    assert sum(sampled.calls.values()) == 4
    assert relative_error(sampled.latent, unpatched("wan")) < CLOSE


@pytest.mark.usefixtures("either_place")
def test_a_redo_keeps_the_controlnet(messages):
    built = controlled_unet()
    sampled = Selected(misbehaving(built.model, "sdpa", "nan", from_step=1), "sdpa").sample(built)
    assert len(messages) == 1
    assert relative_error(sampled.latent, sample(built)) < CLOSE


@pytest.mark.usefixtures("either_place")
def test_a_redo_rewinds_what_a_block_keeps_in_the_options(messages):
    def counting_block(inputs, extra):
        [cache] = inputs["transformer_options"]["caches"]
        cache["end"] = cache.get("end", 0) + 1
        ends.append(cache["end"])
        return extra["original_block"](inputs)

    built, ends = tiny("wan"), []
    model = misbehaving(built.model, "sdpa", "nan", from_step=1)
    model.model_options["transformer_options"]["caches"] = [{}]
    model.set_model_patch_replace(counting_block, "dit", "double_block", 0)
    Selected(model, "sdpa").sample(built, steps=3)
    assert len(messages) == 1
    assert ends == [1, 2, 2, 3]


def test_launches_that_are_split_for_the_watchdog_give_the_same_latent(monkeypatch, messages):
    built, budgets = tiny("flux"), []
    whole = Selected(built.model, "fa2_triton").sample(built)
    monkeypatch.setattr("attention_pack.kernels.launcher.watchdog.flops_per_launch", lambda _: budgets.append(1) or 1)
    monkeypatch.setattr("attention_pack.kernels.launcher.replay._recordings", {})
    split = Selected(built.model, "fa2_triton").sample(built)
    assert budgets
    assert split.calls == {"fa2_triton": 4}
    assert torch.equal(split.latent, whole.latent)
    assert not messages


def test_bad_inputs_are_not_laid_at_attentions_door(messages, device):
    built = tiny("unet")
    model = built.model.clone()
    model.set_model_attn1_patch(lambda q, k, v, _: (q * torch.nan, k, v))
    sampled = Selected(model, "sdpa").sample(built, steps=3)
    [message] = messages
    assert message["backend"] is None
    assert "attention is not the cause" in message["message"]
    assert list(sampled.calls) == ["sdpa"]
    assert not status.set_aside(device)


@pytest.mark.parametrize("error", [torch.OutOfMemoryError, comfy.model_management.InterruptProcessingException])
@pytest.mark.parametrize("from_step", [0, 1])
def test_running_out_of_memory_and_cancel_pass_through(error, from_step, messages):
    def fail(_):
        raise error

    built = tiny("flux")
    with pytest.raises(error):
        Selected(misbehaving(built.model, "sdpa", fail, from_step), "sdpa").sample(built)
    assert Selected(built.model, "sdpa").sample(built).calls == {"sdpa": 4}
    assert not messages


def test_strict_stops_with_the_cause():
    built = tiny("flux")
    with pytest.raises(UserError, match=r"sdpa cannot run this call.*NaN"):
        Selected(misbehaving(built.model, "sdpa", "nan", from_step=1), "sdpa", strict=True).sample(built)


@pytest.mark.parametrize("keep", [False, True])
def test_the_caught_call_is_kept_on_request(keep, tmp_path, monkeypatch):
    monkeypatch.setattr(folder_paths, "output_directory", str(tmp_path))
    built = tiny("flux")
    sampled = Selected(misbehaving(built.model, "sdpa", "noise"), "sdpa", keep_caught_call=keep).sample(built)
    kept = [path.relative_to(tmp_path).as_posix() for path in tmp_path.rglob("*.safetensors")]
    assert len(kept) == keep
    assert all(path in " ".join(sampled.notes) for path in kept)
