"""The selector beside other nodes' overrides, in both orders."""

import pytest
import torch

from attention_pack.nodes.patching.forward_pass.calls import HOOK
from attention_pack.nodes.patching.forward_pass.evaluation import OTHER_NODE
from attention_pack.nodes.patching.interception.hook import replaces_attention
from attention_pack.nodes.patching.models import report
from attention_pack.nodes.patching.models.patch import observe
from sandbox.prompts import relative_error
from sandbox.tiny_models import sample, tiny
from support.selecting import Selected, unpatched

import comfy_extras.nodes_model_advanced
from comfy.ldm.modules.attention import attention_pytorch
from comfy.patcher_extension import CallbacksMP

CLOSE = 5e-3


def with_override(model, override):
    clone = model.clone()
    clone.model_options["transformer_options"][HOOK] = override
    return clone


def halving_node(model):
    """Changes the result of whatever attention it is given, and overwrites an earlier override."""
    return with_override(model, lambda func, *args, **kwargs: func(*args, **kwargs) / 2)


def chaining_node(model):
    """Wraps the function it is given, and hands it to the override that it found."""
    previous = model.model_options["transformer_options"].get(HOOK)

    def override(func, *args, **kwargs):
        def negated(*args, **kwargs):
            return -func(*args, **kwargs)

        return previous(negated, *args, **kwargs) if previous else negated(*args, **kwargs)

    return with_override(model, override)


def sparse_node(model):
    """Like ComfyUI's BlockSparseAttention: takes some calls, chains the rest, and climbs back on top at each step."""
    installed = set()

    def install(options):
        previous = options.get(HOOK)

        def override(func, q, k, v, heads, mask=None, **kwargs):
            if q.shape == k.shape:
                return v.clone()
            kwargs["mask"] = mask
            return previous(func, q, k, v, heads, **kwargs) if previous else func(q, k, v, heads, **kwargs)

        if previous not in installed:
            installed.add(override)
            options[HOOK] = override

    clone = model.clone()
    install(clone.model_options["transformer_options"])
    clone.add_callback(CallbacksMP.ON_PREPARE_STATE, lambda _, __, options: install(options["transformer_options"]))
    return clone


def backend_node(model):
    """ComfyUI's ModelAttentionBackend. Before 0.33 there is none, and other packs' nodes do the same."""
    if node := getattr(comfy_extras.nodes_model_advanced, "ModelAttentionBackend", None):
        return getattr(node(), node.FUNCTION)(model, "pytorch attention")[0]
    return with_override(model, lambda func, *args, **kwargs: attention_pytorch(*args, **kwargs))


@pytest.mark.parametrize("selector_first", [True, False])
@pytest.mark.parametrize(
    ("node", "calls"),
    [
        (halving_node, {"sdpa_math": 4}),
        (chaining_node, {"sdpa_math": 4}),
        (sparse_node, {"sdpa_math": 2, OTHER_NODE: 2}),
    ],
)
def test_what_another_override_adds_still_happens(node, calls, selector_first):
    built = tiny("wan")
    expected = sample(built, node(built.model))
    selected = Selected(built.model if selector_first else node(built.model), "sdpa_math")
    sampled = selected.sample(built, node(selected.model) if selector_first else None)
    assert (sampled.calls, sampled.notes) == (calls, [])
    assert relative_error(sampled.latent, expected) < CLOSE
    assert relative_error(expected, unpatched("wan")) > 4 * CLOSE


def test_overrides_on_both_sides_each_apply_once():
    built = tiny("wan")
    expected = sample(built, chaining_node(halving_node(built.model)))
    selected = Selected(halving_node(built.model), "sdpa_math")
    sampled = selected.sample(built, chaining_node(selected.model))
    assert sampled.calls == {"sdpa_math": 4}
    assert relative_error(sampled.latent, expected) < CLOSE


def test_an_earlier_choice_of_backend_keeps_the_steps_outside_the_range():
    built = tiny("flux")
    sampled = Selected(backend_node(built.model), "sdpa_math", start_step=1).sample(built, steps=3)
    assert sampled.calls == {"sdpa_math": 4, OTHER_NODE: 2}


def test_a_later_choice_of_backend_wins_and_the_user_is_told():
    built = tiny("flux")
    selected = Selected(built.model, "sdpa_math")
    sampled = selected.sample(built, backend_node(selected.model))
    assert (sampled.calls, sampled.notes) == ({OTHER_NODE: 4}, [report.OVERRULED])
    assert torch.equal(sampled.latent, sample(built, backend_node(built.model)))


@pytest.mark.parametrize("later_node", [backend_node, halving_node, lambda model: Selected(model, "sdpa").model])
def test_an_observer_sees_every_call_whatever_comes_after_it(later_node):
    built, seen = tiny("flux"), []
    model = observe(built.model, lambda call, proceed: (seen.append((call.step, call.index)), proceed())[1])
    latent = sample(built, later_node(model))
    assert seen == [(0, 0), (0, 1), (1, 0), (1, 1)]
    assert relative_error(latent, sample(built, later_node(built.model))) < CLOSE


class CallableOverride:
    def __call__(self, func, *args, **kwargs):
        return func(*args, **kwargs)


@pytest.mark.parametrize(
    ("override", "replaces"),
    [
        (lambda func, q, k: attention_pytorch(q, k), True),
        (lambda func, q, k: func(q, k), False),
        (lambda func, q, k: attention_pytorch(q, func), False),
        (lambda func, *args: lambda: func(*args), False),
        (lambda *args: args[0](*args[1:]), False),
        (CallableOverride(), False),
    ],
)
def test_only_an_override_that_cannot_reach_its_function_counts_as_a_backend(override, replaces):
    assert replaces_attention(override) is replaces
