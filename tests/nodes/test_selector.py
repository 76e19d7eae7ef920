"""The selector's inputs, on ComfyUI's own models and samplers."""

import dataclasses
import gc
import weakref

import pytest
import torch

from attention_pack.attention_backends.names import BACKEND_NAMES
from attention_pack.attention_backends.registry import BACKENDS
from attention_pack.kernels.configs.tile import Tile
from attention_pack.nodes.patching.models import report
from attention_pack.nodes.patching.models.patch import observe
from attention_pack.nodes.patching.models.sampling import step_of
from attention_pack.nodes.selector import AttentionPackSelector
from attention_pack.system.errors import UserError
from sandbox.prompts import relative_error
from sandbox.tiny_models import CALLS_PER_EVALUATION, RECIPES, controlled_unet, sample, tiny
from support.selecting import Selected, unpatched

import comfy.ldm.modules.attention
import comfy.sd
from comfy.patcher_extension import WrappersMP

CLOSE = 5e-3


def test_inputs_keep_their_names_and_order_since_saved_workflows_go_by_position():
    inputs = AttentionPackSelector.INPUT_TYPES()
    assert list(inputs["required"]) == ["model", "backend"]
    assert list(inputs["optional"]) == [
        *("cross_backend", "start_step", "end_step", "strict"),
        *("block_m", "block_n", "warps", "stages", "waves_per_eu", "keep_caught_call"),
        *("max_error", "density", "dense_steps"),
    ]
    assert inputs["required"]["backend"][1]["options"] == list(BACKEND_NAMES)


@pytest.mark.parametrize("kind", RECIPES)
def test_attention_matters_to_the_small_models(kind):
    """Otherwise a matching latent would prove nothing."""
    zeroed = observe(tiny(kind).model, lambda _, proceed: proceed() * 0)
    assert relative_error(sample(tiny(kind), zeroed), unpatched(kind)) > 10 * CLOSE


def test_only_the_clone_changes_and_two_clones_can_differ():
    built, default = tiny("flux"), comfy.ldm.modules.attention.optimized_attention
    before = sample(built)
    first, second = Selected(built.model, "fa2_triton"), Selected(built.model, "sdpa_math")
    assert first.sample(built).calls == {"fa2_triton": 4}
    assert second.sample(built).calls == {"sdpa_math": 4}
    assert first.sample(built).calls == {"fa2_triton": 4}
    assert torch.equal(sample(built), before)
    assert (len(first.reports), len(second.reports)) == (2, 1)
    assert (built.model.model_options, built.model.wrappers) == ({"transformer_options": {}}, {})
    assert comfy.ldm.modules.attention.optimized_attention is default


def test_cross_attention_can_have_its_own_backend():
    built = tiny("wan")
    sampled = Selected(built.model, "fa2_triton", cross_backend="sdpa").sample(built)
    assert sampled.calls == {"fa2_triton": 2, "sdpa": 2}
    assert relative_error(sampled.latent, unpatched("wan")) < CLOSE


def test_steps_outside_the_range_run_exactly_as_without_the_node():
    built, selected, plain = tiny("flux"), [], []
    sampled = Selected(built.model, "sage_triton", start_step=2, end_step=3).sample(
        built, steps=4, callback=lambda step, denoised, *_: selected.append(denoised)
    )
    sample(built, steps=4, callback=lambda step, denoised, *_: plain.append(denoised))
    assert sampled.calls == {"comfyui": 6, "sage_triton": 2}
    assert [torch.equal(*pair) for pair in zip(selected, plain, strict=True)] == [True, True, False, False]


@pytest.mark.parametrize(
    ("sampler", "steps_seen"), [("euler", [0, 1, 2]), ("heun", [0, 1, 1, 2, 2]), ("dpmpp_sde", [0, 0, 1, 1, 2])]
)
def test_the_step_follows_the_noise_level_and_not_the_count_of_evaluations(sampler, steps_seen):
    built, seen = tiny("unet"), []
    model = observe(built.model, lambda call, proceed: (call.index or seen.append(call.step), proceed())[1])
    sample(built, model, steps=3, sampler=sampler)
    assert seen == steps_seen


@pytest.mark.parametrize("levels", [[14.6, 3.0, 0.5, 0.0], [1e-4, 0.5, 3.0, 14.6]])
@pytest.mark.parametrize("rounding", [1 - 1e-6, 1, 1 + 1e-6])
def test_each_sigma_of_a_schedule_is_its_own_step_in_either_direction(levels, rounding):
    schedule = torch.tensor(levels)
    assert [step_of(sigma * rounding, schedule) for sigma in schedule] == [0, 1, 2, 2]


def test_a_range_past_the_last_step_is_pointed_out():
    built = tiny("flux")
    sampled = Selected(built.model, "sdpa", start_step=5).sample(built)
    assert sampled.calls == {"comfyui": 4}
    assert "cover none of this sampler's 2 steps" in sampled.notes[0]


def test_of_two_selectors_the_later_wins_where_it_covers_and_each_shows_its_own_calls():
    built = tiny("flux")
    first = Selected(built.model, "sdpa")
    assert Selected(first.model, "sdpa_math", start_step=1).sample(built, steps=3).calls == {"sdpa_math": 4}
    assert (first.reports[-1]["calls"], first.reports[-1]["notes"]) == ({"sdpa": 2}, [])
    assert Selected(first.model, "sdpa_math").sample(built).calls == {"sdpa_math": 4}
    assert first.reports[-1]["notes"] == [report.OVERRULED]


def test_a_hand_set_tile_reaches_the_kernel(monkeypatch):
    built, tiles, run = tiny("flux"), [], BACKENDS["fa2_triton"].run
    monkeypatch.setattr(BACKENDS["fa2_triton"], "run", lambda *args: (tiles.append(args[1]), run(*args))[1])
    [model] = AttentionPackSelector.execute(built.model, "fa2_triton", block_m=64, block_n=32, warps=4, stages=1).args
    assert relative_error(sample(built, model), unpatched("flux")) < CLOSE
    assert tiles == [Tile(64, 32, 4, 1)] * 4


def test_an_unknown_name_over_a_link_is_refused_before_sampling():
    with pytest.raises(UserError, match="There is no backend 'sage'"):
        AttentionPackSelector.execute(tiny("flux").model, "auto", cross_backend="sage")


def test_a_model_that_makes_no_attention_call_is_pointed_out():
    built = tiny("flux")
    model = built.model.clone()
    model.add_wrapper(WrappersMP.DIFFUSION_MODEL, lambda executor, x, *args, **kwargs: x)
    sampled = Selected(model, "fa2_triton").sample(built)
    assert sampled.calls == {}
    assert "never reached the backend" in sampled.notes[0]


@pytest.mark.parametrize("lora_first", [True, False])
def test_a_lora_applies_in_either_order(lora_first):
    def with_lora(model):
        generator = torch.Generator().manual_seed(0)
        lora = {
            "diffusion_model.double_blocks.0.img_attn.qkv.lora_up.weight": torch.randn(384, 4, generator=generator),
            "diffusion_model.double_blocks.0.img_attn.qkv.lora_down.weight": torch.randn(4, 128, generator=generator),
        }
        return comfy.sd.load_lora_for_models(model, None, lora, 0.05, 0)[0]

    built, plain = tiny("flux"), unpatched("flux")
    expected = sample(built, with_lora(built.model))
    selected = Selected(with_lora(built.model) if lora_first else built.model, "fa2_triton")
    sampled = selected.sample(built, None if lora_first else with_lora(selected.model))
    assert sampled.calls == {"fa2_triton": 4}
    assert relative_error(sampled.latent, expected) < CLOSE
    assert relative_error(expected, plain) > 10 * CLOSE


def test_a_controlnet_applies():
    built = controlled_unet()
    expected = sample(built)
    sampled = Selected(built.model, "fa2_triton").sample(built)
    assert sampled.calls == {"fa2_triton": 4 * CALLS_PER_EVALUATION["unet"]}
    assert relative_error(sampled.latent, expected) < CLOSE
    assert relative_error(expected, unpatched("unet")) > 10 * CLOSE


def test_runs_at_changing_sizes_keep_no_tensor_and_no_run_alive():
    tensors, runs = [], []

    def remember(call, proceed):
        out = proceed()
        tensors.extend(weakref.ref(tensor) for tensor in (*call.call.tensors, out))
        runs.append(weakref.ref(call.run))
        return out

    selected = Selected(observe(tiny("wan").model, remember), "auto")
    gc.disable()  # A tensor in a reference cycle would hold its GPU memory for many steps.
    try:
        for width in range(2, 42, 2):
            selected.sample(dataclasses.replace(tiny("wan"), latent={"samples": torch.zeros(1, 16, 1, 4, width)}))
        assert len(tensors) == 20 * 4 * 4
        assert not any(tensor() is not None for tensor in tensors)
    finally:
        gc.enable()
    gc.collect()
    assert not any(run() for run in runs)
