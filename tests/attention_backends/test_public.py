"""`attention_pack.attention` means what SDPA means."""

import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.attention.bias import causal_lower_right

import attention_pack
from attention_pack import attention
from attention_pack.attention_backends.names import BACKEND_NAMES
from attention_pack.attention_backends.registry import BACKENDS
from attention_pack.system.errors import UserError
from sandbox.locations import ROOT
from support.calls import normal_call, right_output
from support.hard_inputs import reference, relative_error

BUNDLED = {
    "fa2_triton": 0.002,
    "sage_triton": 0.02,
    "sage_triton_32x16": 0.02,
    "sage_triton_fp8": 0.06,
    "sage_triton_int8": 0.025,
}


def test_the_names_are_a_promise():
    assert set(BACKEND_NAMES) == {
        *("auto", "auto_quantized", "sdpa", "sdpa_flash", "sdpa_efficient", "sdpa_cudnn", "sdpa_math"),
        *BUNDLED,
        "sparse_triton",
        *("flash_ck", "flash_attn", "sageattention", "comfy_kitchen"),
        *("flash_attn_3", "flash_attn_4", "xformers", "sageattention_3"),
    }
    assert BACKEND_NAMES[0] == "auto"
    assert all(backend.name == name for name, backend in BACKENDS.items())


@pytest.mark.parametrize("backend", BACKEND_NAMES)
def test_every_name_gives_the_right_result_and_keeps_its_inputs(backend, device):
    call = normal_call(device, (1, 2, 128, 64))
    before = [tensor.clone() for tensor in call[:3]]
    assert relative_error(attention(*call[:3], backend=backend), right_output(call)) < 0.06
    assert all(map(torch.equal, call[:3], before))


@pytest.mark.parametrize(("backend", "limit"), BUNDLED.items())
def test_the_bundled_kernels_really_run(backend, limit, device, tap):
    launches = tap(backend)
    call = normal_call(device, (1, 4, 40, 64), keys=50, key_heads=2, scale=0.1, causal=True)
    out = attention(*call[:3], is_causal=True, scale=0.1, enable_gqa=True, backend=backend, strict=True)
    assert len(launches.tiles) == 1
    assert relative_error(out, right_output(call)) < limit


def test_32x16_is_pinned(device, tap):
    launches = tap("sage_triton_32x16")
    attention(*normal_call(device)[:3], backend="sage_triton_32x16", strict=True)
    assert [(tile.block_m, tile.block_n, tile.warps, tile.stages) for tile in launches.tiles] == [(32, 16, 2, 1)]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize(
    "backend", ["fa2_triton", "sdpa", "sdpa_math", "sdpa_efficient", "sdpa_cudnn", "comfy_kitchen"]
)
def test_masked_rows_give_zeros_and_lowest_rows_stay_finite(backend, dtype, device, logged):
    query, key, value = normal_call(device, (1, 2, 64, 64), dtype=dtype)[:3]
    keeps = torch.ones(64, 64, dtype=torch.bool, device=device)
    keeps[3] = keeps[:, 50:] = False
    additive = torch.zeros(64, 64, dtype=dtype, device=device).masked_fill(~keeps, -torch.inf)
    additive[5] = torch.finfo(dtype).min
    for mask in (keeps, additive):
        out = attention(query, key, value, mask, backend=backend)
        assert out.isfinite().all()
        assert not out[:, :, 3].any()
        assert relative_error(out[:, :, 6:], reference(query, key, value, keeps)[:, :, 6:]) < 0.03
    assert not [line for line in logged() if "set aside" in line]


@pytest.mark.parametrize("mask_dtype", [torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize("backend", ["sdpa", "sdpa_math"])
def test_a_mask_of_another_dtype_combines_with_causality(backend, mask_dtype, device):
    mask = torch.linspace(-2, 2, 48, device=device).to(mask_dtype).view(1, 1, 1, 48)
    call = normal_call(device, mask=mask, causal=True)
    out = attention(*call[:4], is_causal=True, backend=backend, strict=True)
    assert relative_error(out, right_output(call)) < 0.003


@pytest.mark.parametrize("scale", [-0.2, 0.0])
def test_a_scale_need_not_be_positive(scale, device):
    call = normal_call(device, scale=scale)
    assert (
        relative_error(attention(*call[:3], scale=scale, backend="sdpa_flash", strict=True), right_output(call)) < 0.002
    )


@settings(max_examples=120, derandomize=True, deadline=None, database=None)
@given(st.data())
def test_leading_dimensions_broadcast_as_in_sdpa(data):
    leading = data.draw(st.lists(st.integers(1, 3), max_size=4))

    def broadcastable(sizes):
        kept = sizes[data.draw(st.integers(0, len(sizes))) :]
        return [data.draw(st.sampled_from([size, 1])) for size in kept]

    generator = torch.Generator().manual_seed(0)
    query = torch.randn(*leading, 3, 4, generator=generator)
    key = torch.randn(*broadcastable(leading), 5, 4, generator=generator)
    value = torch.randn(*broadcastable(leading), 5, 6, generator=generator)
    mask = torch.randn(broadcastable([*leading, 3, 5]), generator=generator) if data.draw(st.booleans()) else None
    scores = query @ key.transpose(-1, -2) / 2 + (0 if mask is None else mask)
    out = attention(query, key, value, mask, backend="sdpa", strict=True)
    torch.testing.assert_close(out, scores.softmax(-1) @ value)


def test_keys_and_values_may_be_grouped_differently():
    query, key, value = torch.randn(1, 4, 5, 8), torch.randn(1, 2, 6, 8), torch.randn(1, 1, 6, 8)
    expected = F.scaled_dot_product_attention(query, key.repeat_interleave(2, 1), value.expand(1, 4, 6, 8))
    torch.testing.assert_close(attention(query, key, value, enable_gqa=True), expected)


@pytest.mark.parametrize(("batch", "queries", "keys"), [(0, 3, 3), (1, 0, 3), (1, 3, 0)])
def test_empty_tensors(batch, queries, keys, device):
    query, key = torch.ones(batch, 2, queries, 8, device=device), torch.ones(batch, 2, keys, 8, device=device)
    assert torch.equal(attention(query, key, key, backend="fa2_triton"), torch.zeros_like(query))


@pytest.mark.parametrize("masking", ["causal", "boolean", "additive"])
def test_with_head_size_0_the_mask_alone_weighs_the_values(masking):
    query, value = torch.zeros(1, 2, 5, 0), normal_call(shape=(1, 2, 5, 8), dtype=torch.float32).value
    seen = torch.ones(5, 5, dtype=torch.bool).tril()
    mask = {"causal": None, "boolean": seen, "additive": torch.where(seen, 0.0, -torch.inf)}[masking]
    out = attention(query, query, value, mask, is_causal=mask is None)
    torch.testing.assert_close(out, value.cumsum(2) / torch.arange(1, 6)[:, None])


@pytest.mark.parametrize("batch", [(), (2,), (2, 3)])
@pytest.mark.parametrize("key_heads", [0, 2])
def test_no_heads_with_grouping_give_an_empty_result_that_has_gradients(batch, key_heads):
    query, key = torch.zeros(*batch, 0, 5, 8, requires_grad=True), torch.zeros(*batch, key_heads, 7, 8)
    out = attention(query, key, key, enable_gqa=True)
    assert (out.shape, out.requires_grad) == (query.shape, True)


def test_autocast_decides_the_dtype(device):
    with torch.autocast(device.type, torch.bfloat16):
        assert attention(*normal_call(device, dtype=torch.float32)[:3], backend="sdpa").dtype == torch.bfloat16


def test_special_tensors_go_to_pytorch():
    query, key, value = normal_call(keys=60, dtype=torch.float32)[:3]
    bias = causal_lower_right(48, 60)
    expected = F.scaled_dot_product_attention(query, key, value, bias)
    torch.testing.assert_close(attention(query, key, value, bias, backend="fa2_triton"), expected)
    with pytest.raises(UserError, match="ordinary, dense tensors"):
        attention(query, key, value, bias, backend="fa2_triton", strict=True)


def test_it_works_inside_vmap():
    query = normal_call(dtype=torch.float32).query
    out = torch.vmap(lambda x: attention(x, x, x, backend="fa2_triton"))(query)
    torch.testing.assert_close(out, F.scaled_dot_product_attention(query, query, query))


def ones(*shape, **options):
    return torch.ones(shape, **options)


FINE = {"query": ones(2, 4, 5, 8), "key": ones(2, 4, 6, 8), "value": ones(2, 4, 6, 8)}


@pytest.mark.parametrize(
    ("changes", "says"),
    [
        ({"backend": "sage"}, "no backend 'sage'.*Choose one of: auto"),
        ({"backend": "FA2_Triton "}, "Did you mean 'fa2_triton'"),
        ({"backend": None}, "no backend None"),
        ({"key": ones(2, 4, 6, 16)}, "one head size"),
        ({"value": ones(2, 4, 7, 8)}, "same number of tokens"),
        ({"key": ones(3, 4, 6, 8)}, "do not broadcast"),
        ({"key": ones(2, 2, 6, 8), "value": ones(2, 2, 6, 8)}, "enable_gqa=True"),
        ({"key": ones(2, 3, 6, 8), "value": ones(2, 3, 6, 8), "enable_gqa": True}, "multiple"),
        ({"value": ones(2, 4, 6, 8, dtype=torch.float16)}, "share one floating-point dtype"),
        ({name: tensor.long() for name, tensor in FINE.items()}, "floating-point"),
        ({"query": ones(8)}, "tokens and channels"),
        ({"query": [1.0]}, "must be tensors"),
        ({"attn_mask": ones(5, 7)}, r"\[5, 7\] does not broadcast"),
        ({"attn_mask": ones(3, 1, 5, 6)}, "does not broadcast"),
        ({"attn_mask": ones(1, 2, 4, 5, 6)}, "does not broadcast"),
        ({"attn_mask": ones(5, 6, dtype=torch.int64)}, "boolean one"),
        ({"dropout_p": 1.5}, "probability"),
        ({"scale": float("nan")}, "finite"),
    ],
)
def test_bad_input_gets_a_clear_error_before_any_launch(changes, says, tap):
    attention(**FINE, backend="sdpa")  # A plan for the good call must not let the bad one through.
    taps = [tap(name) for name in BACKENDS]
    with pytest.raises(UserError, match=says):
        attention(**{**FINE, "backend": "sdpa", **changes})
    assert not any(launches.calls for launches in taps)


@pytest.mark.parametrize(
    ("dtype", "gradients", "dropout", "reason"),
    [
        (torch.float64, False, 0.0, "does not take fp64"),
        (torch.float16, True, 0.0, "no gradients"),
        (torch.float16, False, 0.5, "no dropout"),
    ],
)
def test_what_a_backend_cannot_take_falls_back_and_is_logged_once(
    dtype, gradients, dropout, reason, device, tap, logged
):
    launches = tap("sage_triton")
    for tokens in (16, 16, 24):
        query, key, value = normal_call(device, (1, 2, tokens, 64), dtype=dtype)[:3]
        query.requires_grad_(gradients)
        torch.manual_seed(0)
        out = attention(query, key, value, dropout_p=dropout, backend="sage_triton")
        torch.manual_seed(0)
        expected = F.scaled_dot_product_attention(query, key, value, dropout_p=dropout)
        torch.testing.assert_close(out, expected)
        if gradients:
            torch.testing.assert_close(*(torch.autograd.grad(result.sum(), query)[0] for result in (out, expected)))
    assert not launches.calls
    assert len(logged()) == 1
    assert reason in logged()[0]
    with pytest.raises(ValueError, match=f"sage_triton cannot run.*{reason}"):
        attention(query, key, value, dropout_p=dropout, backend="sage_triton", strict=True)


def test_gradients_are_not_lost_to_a_plan_made_without_them(device):
    query, key, value = normal_call(device)[:3]
    attention(query, key, value, backend="fa2_triton", strict=True)
    assert attention(query.requires_grad_(), key, value, backend="fa2_triton").requires_grad


@pytest.mark.parametrize("backend", ["fa2_triton", "sdpa_math"])
def test_under_torch_compile_it_is_one_op_with_fixed_strides(backend, device, tap):
    launches, graphs = tap(backend), []

    def compiler(graph, inputs):
        graphs.append(graph.code)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    @torch.compile(fullgraph=True, dynamic=True, backend=compiler)
    def block(query, key, value, mask):
        out = attention_pack.attention(query, key, value, mask, scale=0.2, backend=backend, strict=True)
        return out.transpose(1, 2).view(query.shape[0], query.shape[2], -1)

    compiled = []
    for tokens in (24, 40):
        call = normal_call(device, (2, 3, tokens, 64), scale=0.2)
        mask = torch.arange(tokens, device=device) < 20
        expected = right_output(call._replace(mask=mask[None])).transpose(1, 2).flatten(2)
        assert relative_error(block(*call[:3], mask), expected) < 0.002
        compiled.append(len(graphs))
    assert len(launches.calls) == 2
    assert compiled[0] == compiled[1]
    assert graphs[-1].count("torch.ops.") == 1


def test_under_torch_compile_gradients_go_through_pytorch():
    query, key, value = normal_call(dtype=torch.float32)[:3]
    compiled = torch.compile(attention, fullgraph=True, backend="eager")
    assert compiled(query.requires_grad_(), key, value, backend="fa2_triton").requires_grad


def test_with_no_triton_the_pack_loads_lightly_and_sdpa_serves():
    script = f"""
import runpy, sys
runpy.run_path({str(ROOT / "__main__.py")!r})["load_package"]()
import attention_pack.attention_backends.names
assert "torch" not in sys.modules
import torch
from attention_pack import attention
assert "triton" not in sys.modules
sys.modules["triton"] = None
x = torch.ones(1, 1, 4, 8)
assert torch.equal(attention(x, x, x, backend="fa2_triton"), x)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    assert "fa2_triton falls back to sdpa: Triton is not installed" in done.stderr


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["fa2_triton", "sdpa_flash"])
def test_a_cuda_graph_replays_the_call(backend, device):
    call = normal_call(device)
    attention(*call[:3], backend=backend, strict=True)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = attention(*call[:3], backend=backend, strict=True)
    call.value.mul_(2)
    graph.replay()
    assert relative_error(out, right_output(call)) < 0.002
