"""A model whose attention passes the pack by gets no all-clear."""

import dataclasses
import types

import pytest
import torch

from attention_pack.nodes.patching.forward_pass.evaluation import OTHER_NODE
from attention_pack.system.errors import UserError
from sandbox.random_models import build, sample
from support.families import FAMILIES
from support.selecting import Selected, under_always_on

BLOCKS = 3


@pytest.fixture
def h3():
    recipe = FAMILIES["h3"]
    return build(dataclasses.replace(recipe, config={**recipe.config, "num_layers": BLOCKS}), torch.float32)


def own_kernel(self, x, *args, **options):
    return x * 1


def calling_comfyui(self, *args, **options):
    return type(self).forward(self, *args, **options)


def patched(built, part, forward):
    """As KJNodes' memory efficient patches do it."""
    model = built.model.clone()
    for index in range(BLOCKS):
        path = f"diffusion_model.blocks.{index}{part}"
        model.add_object_patch(f"{path}.forward", types.MethodType(forward, model.model.get_submodule(path)))
    return model


@pytest.mark.parametrize(("part", "elsewhere"), [(".attn", {OTHER_NODE: 2 * BLOCKS}), ("", {})])
def test_a_kernel_in_every_block_is_named_and_stops_a_strict_run(h3, part, elsewhere):
    model = patched(h3, part, own_kernel)
    sampled = Selected(model, "sdpa_math").sample(h3, cfg=1.0)
    assert sampled.calls == {"sdpa_math": 2, **elsewhere}  # the prompt refiner's
    [note] = sampled.notes
    assert f"diffusion_model.blocks.*{part}.forward (by {__name__}.own_kernel)" in note
    with pytest.raises(UserError, match=r"own_kernel.*turn strict off"):
        Selected(model, "sdpa_math", strict=True).sample(h3)

    reports = []
    with under_always_on("sdpa_math", reports):
        sample(h3, model, cfg=1.0)
    assert (reports[0]["notes"], "receipt" in reports[0]) == ([note], False)


def test_a_kernel_that_a_loader_built_in_is_noticed_too(h3):
    for block in h3.model.model.diffusion_model.blocks:
        block.attn.forward = types.MethodType(own_kernel, block.attn)
    [note] = Selected(h3.model, "sdpa_math").sample(h3).notes
    assert f"blocks: {BLOCKS}, calls in a step: 0" in note


def test_a_patch_that_calls_comfyuis_attention_is_no_bypass(h3):
    sampled = Selected(patched(h3, ".attn", calling_comfyui), "sdpa_math", strict=True).sample(h3, cfg=1.0)
    assert (sampled.calls, sampled.notes) == ({"sdpa_math": 2 + 2 * BLOCKS}, [])
