"""The selector under torch.compile, as ComfyUI's own compile node sets it up."""

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

from sandbox.faults import misbehaving
from sandbox.prompts import relative_error
from sandbox.tiny_models import sample, tiny
from support.selecting import Selected, unpatched

from comfy.ldm.modules.attention import attention_pytorch
from comfy_api.torch_helpers import set_torch_compile_wrapper
from comfy_extras.nodes_torch_compile import skip_torch_compile_dict

pytestmark = pytest.mark.slow

CLOSE = 5e-3


class Compiler(CompileCounterWithBackend):
    def __call__(self, graph, inputs, options=None):
        return super().__call__(graph, inputs)

    def node(self, model):
        """With fullgraph, a graph break is an error."""
        clone = model.clone()
        set_torch_compile_wrapper(clone, self, {"guard_filter_fn": skip_torch_compile_dict}, fullgraph=True)
        return clone


@pytest.fixture
def compiler():
    torch.compiler.reset()
    yield Compiler("aot_eager")
    torch.compiler.reset()


@pytest.mark.parametrize(("kind", "selector_first"), [("flux", True), ("wan", False), ("unet", True)])
def test_the_model_compiles_to_one_graph(compiler, kind, selector_first):
    built = tiny(kind)
    selected = Selected(built.model if selector_first else compiler.node(built.model), "fa2_triton", strict=True)
    sampled = selected.sample(built, compiler.node(selected.model) if selector_first else None)
    assert list(sampled.calls) == ["fa2_triton"]
    assert compiler.frame_count == 1
    assert relative_error(sampled.latent, unpatched(kind)) < CLOSE


def test_one_graph_serves_every_backend_and_step_range_and_the_guard(compiler):
    built = tiny("flux")
    model = compiler.node(built.model)
    assert Selected(model, "sdpa", start_step=1).sample(built).calls == {"comfyui": 2, "sdpa": 2}
    assert Selected(model, "sdpa_math").sample(built).calls == {"sdpa_math": 4}

    sampled = Selected(misbehaving(model, "sdpa", "nan", from_step=1), "sdpa").sample(built)
    assert "NaN" in sampled.notes[0]
    assert relative_error(sampled.latent, unpatched("flux")) < CLOSE
    assert compiler.frame_count == 1


def test_a_layer_that_calls_pytorch_compiles_to_the_same_graph_and_runs_on_the_backend(compiler):
    def layer(q, k, v, extra):
        gate = torch.softmax(q, 1) + q.softmax(1)
        return torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True) * gate

    built = tiny("unet")
    model = built.model.clone()
    model.set_model_attn2_replace(layer, "middle", 0)
    sampled = Selected(compiler.node(model), "sdpa_math", strict=True).sample(built)
    assert (sampled.calls, compiler.frame_count) == ({"sdpa_math": 8}, 1)
    assert relative_error(sampled.latent, sample(built, model)) < CLOSE
    # The compiler's tables of PyTorch's functions may have been made while those were tapped.
    ones = [torch.ones(1, 2, 8)] * 3
    assert torch.equal(torch.compile(layer, backend="eager", fullgraph=True)(*ones, None), layer(*ones, None))


def test_a_selector_added_after_a_compiled_run_takes_effect(compiler, monkeypatch):
    monkeypatch.setattr("comfy.ldm.flux.math.optimized_attention", attention_pytorch)  # The CPU's own cannot be traced.
    built = tiny("flux")
    model = compiler.node(built.model)
    sample(built, model)
    assert Selected(model, "sdpa_math").sample(built).calls == {"sdpa_math": 4}
    assert compiler.frame_count == 2
