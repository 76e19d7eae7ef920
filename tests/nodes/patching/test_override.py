"""Every form in which ComfyUI's models call attention, against ComfyUI's attention_pytorch."""

import pytest
import torch

from attention_pack.attention_backends.call import Call
from attention_pack.attention_backends.registry import BACKENDS
from attention_pack.nodes.patching.forward_pass.calls import HOOK, host_for
from attention_pack.nodes.patching.forward_pass.evaluation import Evaluation
from attention_pack.nodes.patching.forward_pass.selection import Selection
from attention_pack.nodes.patching.interception.override import make_override
from sandbox.prompts import relative_error

from comfy.ldm.modules import attention
from comfy.ldm.modules.attention import attention_pytorch

BATCH, HEADS, QUERIES, KEYS, SIZE = 2, 2, 20, 12, 64  # As many heads as batches, so that a mix-up broadcasts.
CLOSE = 2e-3


@pytest.fixture
def tensors(device):
    return [torch.randn(BATCH, length, HEADS * SIZE, device=device).half() for length in (QUERIES, KEYS, KEYS)]


def selected(backend, *args, **options):
    """Through ComfyUI's own wrapper. Strict, so that the backend itself ran."""
    override = make_override(Evaluation(Selection(backend, strict=True)))
    return attention_pytorch(*args, **options, transformer_options={HOOK: override})


def reference(q, k, v, *args, **options):
    return attention_pytorch(q.float(), k.float(), v.float(), *args, **options)


def by_heads(tensors):
    return [tensor.unflatten(2, (-1, SIZE)).transpose(1, 2) for tensor in tensors]


@pytest.mark.parametrize("skip_reshape", [False, True])
@pytest.mark.parametrize("skip_output_reshape", [False, True])
def test_layouts(tensors, skip_reshape, skip_output_reshape):
    inputs = by_heads(tensors) if skip_reshape else tensors
    options = {"heads": HEADS, "skip_reshape": skip_reshape, "skip_output_reshape": skip_output_reshape}
    out, expected = selected("fa2_triton", *inputs, **options), reference(*inputs, **options)
    assert out.shape == expected.shape
    assert relative_error(out, expected) < CLOSE


def test_views_into_a_fused_projection(device):
    inputs = torch.randn(BATCH, QUERIES, 3 * HEADS * SIZE, device=device).half().chunk(3, dim=-1)
    assert relative_error(selected("fa2_triton", *inputs, HEADS), reference(*inputs, HEADS)) < CLOSE


@pytest.mark.parametrize("shape", [(QUERIES, KEYS), (BATCH, QUERIES, KEYS), (BATCH, 1, KEYS), (1, HEADS, 1, KEYS)])
@pytest.mark.parametrize("dtype", [torch.bool, torch.float16, torch.bfloat16])
def test_masks_by_position_and_in_another_dtype_than_q(tensors, shape, dtype, device):
    keep = torch.rand(shape, device=device) > 0.4
    keep[..., 0] = True
    mask = keep if dtype == torch.bool else (~keep * torch.finfo(dtype).min).to(dtype)
    out = selected("fa2_triton", *tensors, HEADS, mask)
    assert out.dtype == torch.float16
    assert relative_error(out, reference(*tensors, HEADS, keep)) < CLOSE


def test_v_in_another_dtype_gives_qs(tensors):
    q, k, v = tensors
    out = selected("fa2_triton", q, k, v.bfloat16(), HEADS)
    assert out.dtype == torch.float16
    assert relative_error(out, reference(q, k, v.bfloat16(), HEADS)) < CLOSE


def test_scale_and_grouped_heads(tensors):
    q, k, v = tensors[0], tensors[1][..., :SIZE], tensors[2][..., :SIZE]
    options = {"scale": 0.3, "enable_gqa": True}
    assert (
        relative_error(selected("fa2_triton", q, k, v, HEADS, **options), reference(q, k, v, HEADS, **options)) < CLOSE
    )


@pytest.mark.parametrize("demand", [{"low_precision_attention": False}, {"attn_precision": torch.float32}])
def test_a_call_that_asks_for_full_precision_is_not_quantised(tensors, demand):
    expected = reference(*tensors, HEADS)
    assert relative_error(selected("sage_triton", *tensors, HEADS), expected) > CLOSE
    assert relative_error(selected("sage_triton", *tensors, HEADS, **demand), expected) < CLOSE


@pytest.mark.parametrize("name", ["attention_pytorch", "attention_sub_quad", "attention_split", "attention_basic"])
@pytest.mark.parametrize("shape", [(BATCH, 1, QUERIES, KEYS), (BATCH, 1, 1, KEYS), (1, 1, QUERIES, KEYS)])
def test_falling_back_to_comfyui_keeps_the_meaning_of_a_boolean_mask(tensors, name, shape, device):
    mask = torch.rand(shape, device=device) > 0.4
    mask[0, 0, 0] = False
    call = Call(*by_heads(tensors), mask)
    out = host_for(getattr(attention, name)).function(call)
    if name == "attention_pytorch" and out.is_cuda:  # There, what a row without keys holds is PyTorch's choice.
        out = out * mask.any(3, keepdim=True)
    assert relative_error(out, BACKENDS["sdpa_math"].run(call, None, None)) < CLOSE
