"""sparse_triton through the selector, in real sampling runs."""

from dataclasses import replace

import pytest
import torch

import sandbox.comfyui  # noqa: F401
from attention_pack.attention_backends.adapters import sparse_triton
from attention_pack.attention_backends.adapters.sparse_triton import dense_name
from attention_pack.kernels.sparse import forward as kernels
from attention_pack.nodes.patching.forward_pass import evaluation
from attention_pack.nodes.patching.forward_pass.evaluation import current
from attention_pack.nodes.patching.forward_pass.sparse import sparsity
from attention_pack.nodes.patching.forward_pass.sparse.sparsity import dense_steps_of
from attention_pack.nodes.patching.models import always_on
from attention_pack.nodes.patching.models.patch import observe
from sandbox.faults import misbehaving
from sandbox.random_models import build, sample
from sandbox.tiny_models import RECIPES, tiny
from support.families import FAMILIES
from support.hard_inputs import relative_error
from support.selecting import Selected, under_always_on, unpatched
from support.sparse_inputs import clustered
from support.true_errors import TrueErrors, in_tiles, in_windows

import comfy.samplers


@pytest.fixture
def launches(monkeypatch):
    """Each sparse call's (settings, pattern given, pattern used). The small models' self attention counts as long."""
    seen, forward = [], kernels.forward

    def recorded(*arguments):
        result = forward(*arguments)
        seen.append((arguments[5], arguments[9], result.pattern))
        return result

    monkeypatch.setattr(kernels, "forward", recorded)
    for name, value in (("FEWEST_KEYS", 8), ("FEWEST_QUERIES", 8), ("LEAST_WORK", 0)):
        monkeypatch.setattr(sparse_triton, name, value)
    return seen


def one_head_wan(**changes):
    recipe = replace(RECIPES["wan"], **changes)
    return build(replace(recipe, config={**recipe.config, "dim": 64, "num_heads": 1}), torch.float16)


@pytest.mark.slow
def test_the_first_step_is_dense_and_patterns_last_for_some_steps(launches, device):
    built = one_head_wan()
    selected = Selected(built.model, "sparse_triton", strict=True)
    run = selected.sample(built, steps=4, cfg=1.0)
    assert run.calls == {"sparse_triton": 3, dense_name(device): 5}
    assert [given is not None for _, given, _ in launches] == [False, True, False]
    assert all(map(torch.equal, launches[0][2], launches[1][1]))
    assert "runs short calls and cross attention dense, on sage_triton" in run.notes[0]
    assert relative_error(run.latent, Selected(built.model, "sdpa").sample(built, steps=4, cfg=1.0).latent) < 0.02
    report = selected.reports[-1]["sparse"]
    assert report["density"] == 1  # 32 tokens are one block.
    assert report["worst_error"] < 0.01
    assert "Measured error: 0.00" in report["text"]
    assert "The first step ran dense" in report["text"]
    assert "needed nearly all" not in report["text"]


@pytest.mark.slow
def test_each_conditioning_has_its_own_patterns_and_a_repeated_step_leaves_none(launches):
    built = one_head_wan()
    # Prompts whose lengths cannot be batched make two passes a step.
    built = replace(built, negative=[[built.negative[0][0][:, :5], {}]])
    selected = Selected(built.model, "sparse_triton", cross_backend="sdpa_flash", density=0.5, dense_steps=0)
    clean = selected.sample(built, steps=3)
    assert [given is not None for _, given, _ in launches] == [False, False, True, True, False, False]
    launches.clear()
    repeated = selected.sample(built, misbehaving(selected.model, "sdpa_flash", "nan", from_step=2), steps=3)
    assert [given is not None for _, given, _ in launches] == [False, False, True, True, False, False, False]
    assert relative_error(repeated.latent, clean.latent) < 0.005


@pytest.mark.slow
def test_a_context_window_is_known_by_its_frames(launches, monkeypatch):
    monkeypatch.setattr(sparsity, "PERIOD_PERCENT", 100)
    built, windows = one_head_wan(latent=(1, 16, 4, 4, 4)), []
    selected = Selected(in_windows(built.model, "standard_uniform", 2, 0), "sparse_triton", density=1.0, dense_steps=0)

    def note_window(observed, proceed):
        if observed.index == 0:
            windows.append(current.evaluation.transformer_options["context_window"].index_list)
        return proceed()

    selected.sample(built, observe(selected.model, note_window), steps=3, cfg=1.0)
    assert windows == [[0, 1], [2, 3], [2, 3], [0, 1], [1, 2], [2, 3], [0, 1]]
    assert [given is not None for _, given, _ in launches] == [False, False, True, True, False, True, True]


@pytest.mark.slow
def test_a_tile_is_known_by_what_it_holds_and_not_by_its_turn(launches, monkeypatch):
    def numbered_orders(query, *_):  # Each grouping can be told by its first token.
        return (torch.arange(query.shape[2], device=query.device).int().roll(len(launches))[None, None],) * 2

    monkeypatch.setattr("attention_pack.kernels.sparse.forward._orders", numbered_orders)
    monkeypatch.setattr(sparsity, "PERIOD_PERCENT", 100)
    built = one_head_wan(latent=(1, 16, 2, 4, 16))
    selected = Selected(in_tiles(built.model, 8, iter((0, 8, 3))), "sparse_triton", density=1.0, dense_steps=0)
    selected.sample(built, steps=3, cfg=1.0)
    (_, _, left), (_, _, right), *later = launches
    owners = {left.key_order.flatten()[0].item(): "left", right.key_order.flatten()[0].item(): "right"}
    assert [given and owners[given.key_order.flatten()[0].item()] for _, given, _ in later] == [
        "right",
        "left",
        None,
        None,
    ]


def measured_run(steps, **options):
    """Random weights give flat attention, so the calls get other inputs. Their keys move at every step."""
    built, inputs = one_head_wan(latent=(1, 16, 2, 32, 32)), clustered(512, 512, 64, nats=12)

    def plant(observed, proceed):
        if observed.index == 0:
            for tensor, planted, moves in zip(observed.call.tensors, inputs, (0, 1, 1), strict=True):
                tensor.copy_(planted.roll(moves * observed.step, 2))
        return proceed()

    selected = Selected(built.model, "sparse_triton", cross_backend="sdpa", dense_steps=0, **options)
    truth = TrueErrors(observe(selected.model, plant))
    selected.sample(built, truth.model, steps=steps, cfg=1.0)
    return truth.all(), selected.reports[-1]["sparse"]


@pytest.mark.slow
def test_the_budget_holds_and_the_node_tells_the_truth_when_a_grouping_goes_stale(launches, monkeypatch):
    monkeypatch.setattr(sparsity, "PERIOD_PERCENT", 100)
    errors, report = measured_run(2, max_error=0.1)
    _, (_, given, mended) = launches
    assert given.kept.item() < mended.kept.item()
    assert len(errors) == 2
    assert 0.03 < errors.max() < 0.1 * 1.25
    assert report["mean_error"] == pytest.approx(errors.mean().item(), rel=0.3)
    assert report["worst_error"] == pytest.approx(errors.max().item(), rel=0.3)


@pytest.mark.slow
def test_a_density_is_measured_too_and_overrides_max_error(launches):
    errors, report = measured_run(1, density=0.125)
    assert report["worst_error"] == pytest.approx(errors.item(), rel=0.3)
    assert "in the worst head. density is set, so max_error did not apply." in report["text"]


@pytest.mark.slow
def test_a_models_prompt_tokens_reach_the_kernel_in_every_block(launches):
    built = tiny("flux")
    run = Selected(built.model, "sparse_triton", density=1.0).sample(built, cfg=1.0)
    assert [(each.exact_keys, each.dense_queries) for each, *_ in launches] == [(((0, 7),), ((0, 7),))] * 2
    assert relative_error(run.latent, unpatched("flux", cfg=1.0)) < 0.02


@pytest.mark.parametrize("kind", ["wan", "flux", "unet"])
def test_the_noisiest_fifth_of_a_schedule_stays_dense(kind):
    noise = tiny(kind).model.get_model_object("model_sampling")
    schedules = [comfy.samplers.calculate_sigmas(noise, "simple", steps) for steps in (1, 4, 5, 6, 15, 20, 50)]
    assert [dense_steps_of(noise, sigmas) for sigmas in schedules] == [1, 1, 1, 2, 3, 4, 10]


@pytest.mark.slow
def test_samplers_that_share_a_schedule_share_its_dense_steps(launches, device):
    built = one_head_wan()
    selected = Selected(built.model, "sparse_triton", cross_backend="sdpa")
    halves = [selected.sample(built, steps=4, cfg=1.0, **steps) for steps in ({"last_step": 2}, {"start_step": 2})]
    assert [(half.calls.get(dense_name(device), 0), half.calls["sparse_triton"]) for half in halves] == [(1, 1), (0, 2)]
    assert [given is not None for _, given, _ in launches] == [False, False, True]
    assert "ran dense" not in selected.reports[-1]["sparse"]["text"]
    assert dense_name(device) not in selected.sample(built, steps=1, cfg=1.0, denoise=0.2).calls


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "sampling", "why"),
    [({"dense_steps": 1}, {"denoise": 0.2}, "dense_steps is 1"), ({}, {}, "the noise was still high")],
)
def test_a_run_of_dense_steps_alone_says_so(launches, options, sampling, why):
    built = one_head_wan()
    selected = Selected(built.model, "sparse_triton", **options)
    selected.sample(built, steps=1, cfg=1.0, **sampling)
    assert not launches
    assert f"Every step ran dense, since {why}" in selected.reports[-1]["sparse"]["text"]


@pytest.mark.slow
def test_a_call_that_is_cut_for_lack_of_memory_is_reported_and_keeps_its_patterns(launches, monkeypatch):
    def one_head_at_most(query, *arguments):
        if query.shape[1] > 1:
            raise torch.OutOfMemoryError
        return forward(query, *arguments)

    def report():
        selected = Selected(built.model, "sparse_triton", density=0.5, dense_steps=0)
        selected.sample(built, steps=2, cfg=1.0, denoise=0.3)
        return {name: selected.reports[-1]["sparse"][name] for name in ("density", "mean_error", "worst_error")}

    built, forward = build(replace(RECIPES["wan"], latent=(1, 16, 2, 16, 32)), torch.float16), kernels.forward
    whole = report()
    assert whole["worst_error"] > 0
    monkeypatch.setattr(kernels, "forward", one_head_at_most)
    report()
    launches.clear()
    assert report() == pytest.approx(whole, rel=0.2)
    first, second, *later = launches
    assert [given is None for _, given, _ in launches] == [True, True, False, False]
    for (_, _, made), (_, given, _) in zip((first, second), later, strict=True):
        assert all(map(torch.equal, made, given))


@pytest.mark.slow
@pytest.mark.parametrize("frames", [1, 2])
def test_always_on_races_for_the_dense_passes_since_it_replaces_other_int8(launches, frames, monkeypatch):
    asked, attend = set(), evaluation.attend
    monkeypatch.setattr(evaluation, "attend", lambda request, call: asked.add(request.backend) or attend(request, call))
    with always_on.applied("sparse_triton"):
        sample(one_head_wan(latent=(1, 16, frames, 8, 8)), steps=1, cfg=1.0)
    assert asked == {"auto_quantized"}


@pytest.mark.slow
@pytest.mark.parametrize(("frames", "is_sparse"), [(1, False), (2, True)])
def test_always_on_makes_only_video_sparse(launches, frames, is_sparse):
    built, reports = one_head_wan(latent=(1, 16, frames, 8, 8)), []
    with under_always_on("sparse_triton", reports):
        sample(built, steps=2, cfg=1.0)
        assert bool(launches) == is_sparse
        assert (reports[-1]["sparse"]["text"] == sparsity.STILL_IMAGE) != is_sparse
        assert Selected(built.model, "sparse_triton").sample(built, cfg=1.0).calls["sparse_triton"] == 1


@pytest.mark.slow
@pytest.mark.parametrize(("family", "is_sparse"), [("qwen", False), ("zimage", False), ("h3", True), ("ltx2", True)])
def test_always_on_tells_the_video_models_from_the_others(launches, family, is_sparse):
    with always_on.applied("sparse_triton"):
        sample(build(FAMILIES[family], torch.bfloat16), steps=1, cfg=1.0, denoise=0.5)
    assert bool(launches) == is_sparse
