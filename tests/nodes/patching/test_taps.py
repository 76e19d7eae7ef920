"""All of a run's attention reaches the backend, however the model calls it, and nothing else does."""

import threading

import pytest
import torch
import torch.nn.functional as F

from attention_pack.nodes.patching.forward_pass import head_groups
from attention_pack.nodes.patching.forward_pass.calls import HOOK
from attention_pack.nodes.patching.models.patch import observe
from attention_pack.system.errors import UserError
from sandbox.faults import misbehaving
from sandbox.prompts import relative_error
from sandbox.tiny_models import controlled_unet, sample, tiny
from support.census import Census
from support.families import FAMILIES, family, flat
from support.selecting import Selected, unpatched

from comfy.ldm.modules.attention import attention_pytorch, optimized_attention

CLOSE = 5e-3


@pytest.mark.parametrize("name", FAMILIES)
def test_each_family_leaves_no_attention_outside_and_matches_its_unpatched_latent(name):
    built = family(name)
    with Census() as unpatched_census:
        expected = flat(sample(built, steps=1))
    with Census() as census:
        sampled = Selected(built.model, "sdpa_math", strict=True).sample(built, steps=1)
    assert census.outside == []
    assert (list(sampled.calls), sampled.notes) == (["sdpa_math"], [])
    assert sampled.calls["sdpa_math"] == len(unpatched_census.outside)
    assert relative_error(flat(sampled.latent), expected) < 1e-4
    zeroed = sample(built, observe(built.model, lambda _, proceed: proceed() * 0), steps=1)
    assert relative_error(flat(zeroed), expected) > 1e-3


@pytest.mark.parametrize("name", ["sd35", "ernie"])
def test_the_bundled_kernel_takes_what_used_to_pass_it_by(name):
    built = family(name, torch.float16)
    sampled = Selected(built.model, "fa2_triton", strict=True).sample(built, steps=1)
    assert list(sampled.calls) == ["fa2_triton"]
    assert relative_error(sampled.latent, sample(built, steps=1)) < 2 * CLOSE


def test_h3_which_hands_over_containers_from_0_33_on_gives_the_same_in_groups_of_heads(monkeypatch):
    built = family("h3")
    whole = Selected(built.model, "sdpa").sample(built)
    monkeypatch.setattr(head_groups, "LEAST_BYTES", 0)
    grouped = Selected(built.model, "sdpa").sample(built)
    assert grouped.calls == whole.calls
    assert relative_error(flat(grouped.latent), flat(whole.latent)) < 1e-4
    assert torch.equal(flat(Selected(built.model, "sdpa", start_step=9).sample(built).latent), flat(sample(built)))


def test_a_controlnet_runs_on_the_backend_within_the_step_range():
    built = controlled_unet()
    with Census() as census:
        whole = Selected(built.model, "sdpa_math", strict=True).sample(built)
    assert (whole.calls, census.outside) == ({"sdpa_math": 16}, [])
    assert Selected(built.model, "sdpa_math", start_step=1).sample(built).calls == {"sdpa_math": 8, "comfyui": 8}
    assert "get_control" not in vars(built.positive[0][1]["control"])


def test_a_controlnet_is_under_the_guard():
    built = controlled_unet()
    sampled = Selected(misbehaving(built.model, "sdpa", "nan", from_step=1), "sdpa").sample(built)
    assert sampled.calls["sdpa"] == 8
    assert relative_error(sampled.latent, sample(built)) < CLOSE


def with_layer(attend):
    """Cross attention in the middle block replaced, as IPAdapter does it."""
    model = tiny("unet").model.clone()
    model.set_model_attn2_replace(lambda q, k, v, extra: attend(q, k, v, extra["n_heads"]), "middle", 0)
    return model


def by_sdpa(q, k, v, heads, **options):
    q, k, v = (tensor.unflatten(2, (heads, -1)).transpose(1, 2) for tensor in (q, k, v))
    return F.scaled_dot_product_attention(q, k, v, **options).transpose(1, 2).flatten(2)


def by_sdpa_on_three_dimensions(q, k, v, heads):
    return F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=0.1).view(-1).view(q.shape)


def by_hand(q, k, v, heads):
    return (q @ k.transpose(1, 2) / 8).softmax(dim=-1) @ v


def in_an_odd_form(q, k, v, heads):
    return attention_pytorch(q, k.flatten(0, 1)[None], v.flatten(0, 1)[None], heads)


@pytest.mark.parametrize("attend", [optimized_attention, attention_pytorch, by_sdpa, by_sdpa_on_three_dimensions])
def test_another_packs_layer_runs_on_the_backend(attend):
    built, model = tiny("unet"), with_layer(attend)
    sampled = Selected(model, "fa2_triton", strict=True).sample(built, steps=1)
    assert sampled.calls == {"fa2_triton": 4}
    assert relative_error(sampled.latent, sample(built, model, steps=1)) < CLOSE


@pytest.mark.parametrize(
    ("attend", "reason"),
    [
        (by_hand, "matrix products"),
        (lambda q, k, v, heads: F.softmax(q @ k.mT / 8, dim=2) @ v, "matrix products"),
        (lambda q, k, v, heads: torch.softmax(q @ k.mT / 8, -1) @ v, "matrix products"),
        (in_an_odd_form, "usual forms"),
        (lambda *args: by_sdpa(*args, dropout_p=1e-9), "being trained"),
    ],
)
def test_what_cannot_be_taken_is_counted_and_named_and_stops_a_strict_run(attend, reason):
    built, model = tiny("unet"), with_layer(attend)
    sampled = Selected(model, "sdpa").sample(built)
    assert sampled.calls == {"sdpa": 6, "comfyui": 2}
    [note] = sampled.notes
    assert __name__ in note
    assert reason in note
    assert relative_error(sampled.latent, sample(built, model)) < CLOSE
    with pytest.raises(UserError, match=f"{__name__}.*{reason}.*strict off"):
        Selected(model, "sdpa", strict=True).sample(built)


def test_another_thread_is_left_alone_during_a_run():
    def attend_here_and_in_a_thread(*args):
        thread = threading.Thread(target=lambda: (by_sdpa(*args), optimized_attention(*args), by_hand(*args)))
        thread.start()
        thread.join()
        return optimized_attention(*args)

    assert Selected(with_layer(attend_here_and_in_a_thread), "sdpa", strict=True).sample(tiny("unet")).calls == {
        "sdpa": 8
    }


def test_after_a_failed_run_every_tap_is_gone():
    def tapped():
        cells = [cell.cell_contents for cell in optimized_attention.__closure__]
        own = "softmax" in vars(torch.Tensor), "extra_conds" in vars(tiny("unet").model.model)
        return cells, F.scaled_dot_product_attention, torch.softmax, own

    def fail(*_):
        during.append(tapped())
        raise KeyError

    before, during = tapped(), []
    selected = Selected(with_layer(fail), "sdpa")
    with pytest.raises(KeyError):
        selected.sample(tiny("unet"))
    assert tapped() == before != during[0]
    assert selected.reports[0]["finished"] is False


def test_a_step_outside_the_range_has_no_override_which_would_cost_the_preferred_attention():
    def note_override(q, k, v, extra):
        overridden.append(HOOK in extra)
        return q, k, v

    built, overridden = tiny("unet"), []
    model = built.model.clone()
    model.set_model_attn1_patch(note_override)
    sampled = Selected(model, "sdpa", start_step=1).sample(built)
    assert overridden == [False, False, True, True]
    assert relative_error(sampled.latent, unpatched("unet")) < CLOSE
