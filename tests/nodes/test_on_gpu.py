"""Real faults and a real compiler, through ComfyUI's sampling."""

import dataclasses

import pytest
import torch

from attention_pack.kernels.configs.tile import Tile
from attention_pack.nodes.patching.forward_pass.calls import HOOK
from sandbox.faults import misbehaving
from sandbox.prompts import relative_error
from sandbox.tiny_models import sample, tiny
from support.selecting import Selected, unpatched

from comfy_extras.nodes_torch_compile import TorchCompileModel

pytestmark = pytest.mark.gpu
CLOSE = 5e-3


def test_a_tile_that_is_too_large_steps_down_the_ladder():
    built = tiny("flux")
    sampled = Selected(built.model, "fa2_triton", tile=Tile(64, 256, 4, 8)).sample(built)
    assert sampled.calls == {"fa2_triton": 4}
    [note] = sampled.notes
    assert "shared memory" in note
    assert relative_error(sampled.latent, unpatched("flux")) < CLOSE


def test_sageattention_overflowing_on_large_values_loses_those_calls():
    def large_from_the_third_step(func, q, k, v, *args, **kwargs):
        options = kwargs["transformer_options"]
        factor = 2.0**17 if options["sigmas"][0] <= options["sample_sigmas"][2] else 1.0
        return func(q, k, v * factor, *args, **kwargs) / factor

    built = dataclasses.replace(tiny("wan", torch.bfloat16), latent={"samples": torch.zeros(1, 16, 2, 32, 32)})
    model = built.model.clone()
    model.model_options["transformer_options"][HOOK] = large_from_the_third_step
    sampled = Selected(model, "sageattention", cross_backend="sdpa").sample(built, steps=4)
    assert sampled.calls["sageattention"] == 2
    [note] = sampled.notes
    assert note.startswith("sageattention gets some of these calls wrong")
    assert relative_error(sampled.latent, sample(built, model, steps=4)) < 0.03


def test_the_guard_works_inside_comfyuis_compile_node():
    built = tiny("flux")
    [compiled] = TorchCompileModel.execute(built.model, "inductor").args
    sampled = Selected(misbehaving(compiled, "fa2_triton", "nan", from_step=2), "fa2_triton").sample(built, steps=3)
    assert sampled.calls["fa2_triton"] == 4
    [note] = sampled.notes
    assert "NaN" in note
    assert relative_error(sampled.latent, unpatched("flux", steps=3)) < CLOSE
