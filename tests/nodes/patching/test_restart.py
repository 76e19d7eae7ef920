"""A short pass's flag is read a pass late, and a fault then starts the sampler again."""

import math

import pytest
import torch

from attention_pack.attention_backends.guard import flag, late_reading, watch
from sandbox.prompts import relative_error
from sandbox.tiny_models import CALLS_PER_EVALUATION, controlled_unet, tiny
from support.calls import Tap, one_nan, zeros
from support.selecting import Selected

import comfy.model_management

import latent_preview  # isort: skip

STEPS, CALLS = 4, CALLS_PER_EVALUATION["flux"]


@pytest.fixture(autouse=True)
def _busy_gpu(monkeypatch):
    """No reading has arrived when its pass ends."""
    monkeypatch.setattr(flag.Reading, "has_arrived", False)
    monkeypatch.setattr(late_reading, "TWO_SHORT_PASSES_SECONDS", math.inf)


@pytest.fixture
def waits(monkeypatch):
    """One entry for each pass that waited for its own flag."""
    seen, saw_trouble = [], watch.Watch.saw_trouble
    monkeypatch.setattr(
        watch.Watch, "saw_trouble", lambda each: seen.extend([each] * bool(each.calls)) or saw_trouble(each)
    )
    return seen


def spoiling(monkeypatch, fault, launches):
    """`launches` count from 0."""
    tap = Tap(monkeypatch, "sdpa")
    tap.fault = lambda out, tile: fault(out, tile) if len(tap.calls) - 1 in launches else out
    return tap


def test_ksampler_on_a_plain_model_never_waits_for_its_own_pass(waits):
    built = tiny("flux")
    callback = latent_preview.prepare_callback(built.model, STEPS)
    assert Selected(built.model, "sdpa").sample(built, steps=STEPS, callback=callback).calls == {"sdpa": STEPS * CALLS}
    assert not waits


@pytest.mark.parametrize("fault", [one_nan, zeros])
@pytest.mark.parametrize("from_step", [1, STEPS - 1])
def test_a_late_fault_is_mended_and_told_once(fault, from_step, monkeypatch):
    built = tiny("flux")
    clean = Selected(built.model, "sdpa").sample(built, steps=STEPS)
    spoiling(monkeypatch, fault, range(from_step * CALLS, 1000))
    sampled = Selected(built.model, "sdpa").sample(built, steps=STEPS)
    assert relative_error(sampled.latent, clean.latent) < 5e-3
    [note] = sampled.notes
    assert note.startswith("sdpa returned")
    assert sum(sampled.calls.values()) == STEPS * CALLS


@pytest.mark.parametrize("sampler", ["euler_ancestral", "dpmpp_2m_sde", "uni_pc", "euler_cfg_pp", "ddim", "lcm"])
def test_a_restart_draws_the_same_noise(sampler, monkeypatch):
    built = tiny("unet")
    clean = Selected(built.model, "sdpa").sample(built, steps=STEPS, sampler=sampler)
    tap = spoiling(monkeypatch, one_nan, [CALLS_PER_EVALUATION["unet"] + 1])
    sampled = Selected(built.model, "sdpa").sample(built, steps=STEPS, sampler=sampler)
    assert len(tap.calls) >= clean.calls["sdpa"] + 2 * CALLS_PER_EVALUATION["unet"]
    assert torch.equal(sampled.latent, clean.latent)
    assert sampled.calls == clean.calls
    assert not sampled.notes


def test_wrong_values_that_only_the_spot_check_saw_are_found_again(monkeypatch):
    built, spots = tiny("flux"), iter([0, 1])
    Selected(built.model, "sdpa").sample(built)
    monkeypatch.setattr(watch, "next_spot", lambda call: watch.Spot(None, CALLS, next(spots, 0), 0))
    tap = Tap(monkeypatch, "sdpa")
    tap.fault = lambda out, tile: zeros(out, tile) if watch.current.watch.calls == 1 else out
    [note] = Selected(built.model, "sdpa").sample(built, steps=STEPS).notes
    assert note.startswith("sdpa returned zeros")


def test_cancel_is_not_lost_to_a_restart(monkeypatch):
    def fault(out, tile):
        if len(tap.calls) > CALLS:
            raise comfy.model_management.InterruptProcessingException
        return one_nan(out, tile)

    built = tiny("flux")
    Selected(built.model, "sdpa").sample(built)
    tap = spoiling(monkeypatch, fault, [CALLS - 1, CALLS])
    with pytest.raises(comfy.model_management.InterruptProcessingException):
        Selected(built.model, "sdpa").sample(built)


def test_long_passes_are_each_waited_for(waits, monkeypatch):
    monkeypatch.setattr(late_reading, "TWO_SHORT_PASSES_SECONDS", 0)
    Selected(tiny("flux").model, "sdpa").sample(tiny("flux"), steps=2)
    assert len(waits) == 2


def override(function, *args, **options):
    return function(*args, **options)


@pytest.mark.parametrize(
    "add",
    [
        lambda model: model.set_model_attn1_patch(lambda q, k, v, _: (q, k, v)),
        lambda model: model.set_model_sampler_post_cfg_function(lambda step: step["denoised"]),
        lambda model: model.add_wrapper("apply_model", override),
        lambda model: model.add_object_patch("diffusion_model.remembers", object()),
        lambda model: model.model_options["transformer_options"].update(optimized_attention_override=override),
    ],
)
def test_another_nodes_code_never_sees_a_pass_that_was_not_read(add, waits):
    built = tiny("unet")
    add(model := built.model.clone())
    Selected(model, "sdpa").sample(built, steps=2)
    assert len(waits) == 2


def test_nor_does_its_callback_or_a_controlnet(waits):
    Selected(tiny("unet").model, "sdpa").sample(tiny("unet"), steps=2, callback=lambda *_: None)
    assert len(waits) == 2
    built = controlled_unet()
    Selected(built.model, "sdpa").sample(built, steps=2)
    assert len(waits) == 6
