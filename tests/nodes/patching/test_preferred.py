"""A checkpoint's own choice of attention, which ComfyUI 0.30 lacks. The stand-in ranks it as later ones do."""

import functools

import pytest
import torch

from attention_pack.nodes.patching.forward_pass.calls import HOOK
from attention_pack.nodes.patching.interception.preferred import CHECKPOINT
from attention_pack.nodes.patching.models import always_on
from sandbox.tiny_models import sample, tiny
from support.selecting import Selected, under_always_on

from comfy.ldm.modules import attention

exact = attention.attention_pytorch.__wrapped__


class Preference(torch.nn.Module):
    function = None


def attention_comfy_kitchen_int8(*args, **options):
    return exact(*args, **options) / 2


def attention_comfy_kitchen_sol(*args, tau, **options):
    return exact(*args, **options) / tau


@pytest.fixture
def preference(monkeypatch):
    """Of Wan's self attention. Its cross attention has none."""
    usual, chosen = attention.optimized_attention, Preference()

    def ranked(q, k, v, *args, transformer_options, **options):
        prefers = q.shape == k.shape and HOOK not in transformer_options
        return (chosen.function if prefers else usual)(
            q, k, v, *args, transformer_options=transformer_options, **options
        )

    monkeypatch.setattr(attention, "ComfyAttention", Preference, raising=False)
    monkeypatch.setattr("comfy.ldm.wan.model.optimized_attention", ranked)
    tiny("wan").model.model.diffusion_model.blocks[0].self_attn.comfy_attention = chosen
    yield chosen
    del tiny("wan").model.model.diffusion_model.blocks[0].self_attn.comfy_attention


@pytest.mark.parametrize(
    ("function", "backend", "stays"),
    [
        (attention_comfy_kitchen_int8, "auto", True),
        (attention_comfy_kitchen_int8, "sdpa_math", True),
        (attention_comfy_kitchen_int8, "auto_quantized", False),
        (functools.partial(attention_comfy_kitchen_sol, tau=2), "auto_quantized", True),
    ],
)
def test_always_on_leaves_it_unless_it_races_at_that_precision(preference, function, backend, stays):
    preference.function, reports = function, []
    expected = sample(tiny("wan"))
    with under_always_on(backend, reports):
        latent = sample(tiny("wan"))
    calls = reports[0]["calls"]
    assert (calls.get(CHECKPOINT, 0), sum(calls.values())) == (2 * stays, 4)
    assert torch.allclose(latent, expected, atol=0.02) == stays
    assert preference.function is function


def test_a_selector_replaces_it(preference):
    preference.function = attention_comfy_kitchen_int8
    with always_on.applied("auto"):
        assert Selected(tiny("wan").model, "sdpa_math").sample(tiny("wan")).calls == {"sdpa_math": 4}
