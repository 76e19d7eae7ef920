"""Always on, in a node that has a sampler of its own."""

import pytest
import torch
import torch.nn.functional as F
import torch.utils.checkpoint

from attention_pack.attention_backends.adapters.sparse_triton import dense_name
from attention_pack.attention_backends.registry import BACKENDS
from attention_pack.nodes.patching.interception import ambient
from attention_pack.nodes.patching.models import always_on
from sandbox import own_sampler
from sandbox.faults import FAULTS
from sandbox.prompts import relative_error
from sandbox.tiny_models import sample, tiny
from support.selecting import Selected, under_always_on, unpatched

import comfy.model_management
from comfy.ldm.modules.attention import optimized_attention

CLOSE = 5e-3


@pytest.fixture
def noise():
    values = torch.randn(1, 2, 24, 64, generator=torch.Generator().manual_seed(0))
    return values.to(comfy.model_management.get_torch_device(), torch.float16)


def in_a_node(backend, work):
    reports = []
    with (
        torch.inference_mode(),
        under_always_on(backend, reports),
        always_on.around_node("Wrapper", backend),
    ):
        result = work()
    return result, {report["part"]: report["calls"] for report in reports}


def test_its_calls_reach_the_backend_under_any_name_and_afterwards_the_names_are_as_they_were(noise):
    result, calls = in_a_node("fa2_triton", lambda: own_sampler.denoise(noise))
    assert calls == {"Wrapper": {"fa2_triton": 4}}
    assert relative_error(result, own_sampler.denoise(noise)) < CLOSE
    assert own_sampler.sdpa is F.scaled_dot_product_attention is torch._C._nn.scaled_dot_product_attention

    tokens = noise[0]
    assert in_a_node("sdpa_math", lambda: optimized_attention(tokens, tokens, tokens, 1))[1] == {
        "Wrapper": {"sdpa_math": 1}
    }


@pytest.mark.parametrize("fault", ["nan", "raises"])
def test_a_backend_that_goes_wrong_in_mid_run_spoils_nothing(noise, fault, monkeypatch):
    backend, launches = BACKENDS["sdpa"], []
    run = backend.run

    def spoiled_later(*args):
        launches.append(True)
        return FAULTS[fault](run(*args)) if len(launches) > 6 else run(*args)

    monkeypatch.setattr(backend, "run", spoiled_later, raising=False)
    result, calls = in_a_node("sdpa", lambda: own_sampler.denoise(noise, steps=5))
    assert 0 < calls["Wrapper"]["sdpa"] < sum(calls["Wrapper"].values()) == 10
    assert relative_error(result, own_sampler.denoise(noise, steps=5)) < CLOSE


@pytest.mark.parametrize("backend", ["sage_triton", "sparse_triton"])
def test_only_calls_that_look_like_a_denoisers_are_quantised(noise, backend, monkeypatch):
    def quantized(query, **options):
        calls = in_a_node(backend, lambda: F.scaled_dot_product_attention(query, query, query, **options))[1]
        return calls == {"Wrapper": {backend if backend == "sage_triton" else dense_name(noise.device): 1}}

    monkeypatch.setattr(ambient, "LEAST_QUANTIZED_QUERIES", noise.shape[2])
    assert quantized(noise)
    assert not quantized(noise[:, :1])
    assert not quantized(noise[:, :, 1:])
    assert not quantized(noise, is_causal=True)


def test_training_is_left_as_it_is_even_where_it_runs_without_gradients(noise):
    def train():
        with torch.inference_mode(False):
            weights = noise.float().requires_grad_()
            torch.utils.checkpoint.checkpoint(own_sampler.denoise, weights, use_reentrant=True).sum().backward()
            return weights.grad

    gradient, calls = in_a_node("fa2_triton", train)
    assert calls == {}
    assert torch.equal(gradient, train())


def test_a_node_may_still_script_its_attention(noise):
    def attend(x):
        return torch.softmax(F.scaled_dot_product_attention(x, x, x), -1)

    assert torch.equal(in_a_node("sdpa_math", lambda: torch.jit.script(attend)(noise))[0], attend(noise))


def test_comfyuis_samplers_in_the_node_keep_their_own_guard_and_choices():
    built = tiny("flux")
    assert in_a_node("sdpa_math", lambda: sample(built))[1] == {"model": {"sdpa_math": 4}}
    selected = Selected(built.model, "sdpa")
    sampled, calls = in_a_node("sdpa_math", lambda: selected.sample(built))
    assert (sampled.calls, calls) == ({"sdpa": 4}, {"model": {}})
    latent, calls = in_a_node("fa2_triton", always_on.suspended()(lambda: sample(built)))
    assert calls == {}
    assert torch.equal(latent, unpatched("flux"))
