"""`return_lse`, against float64. On a GPU, every backend that gives it there."""

import math

import pytest
import torch

from attention_pack import attention
from attention_pack.attention_backends import dispatch
from attention_pack.attention_backends.plan import Request
from attention_pack.attention_backends.registry import BACKENDS
from support.calls import normal_call, right_output
from support.hard_inputs import relative_error

WITH_MASKS = ["fa2_triton", "sage_triton", "sage_triton_fp8", "sage_triton_int8", "sdpa", "sdpa_math"]
WITHOUT_MASKS = [
    "sdpa_flash",
    *(pytest.param(name, marks=pytest.mark.gpu) for name in ("sdpa_cudnn", "sdpa_efficient")),
]


def right_lse(call):
    key = call.key.double().repeat_interleave(call.query.shape[1] // call.key.shape[1], 1)
    scores = call.query.double() @ key.mT * call.softmax_scale
    if call.mask is not None:
        scores = scores.masked_fill(~call.mask, -math.inf) if call.mask.dtype == torch.bool else scores + call.mask
    if call.causal:
        scores = scores.masked_fill(torch.ones_like(scores, dtype=torch.bool).triu(1), -math.inf)
    return scores.logsumexp(3).float()


def ask(call, backend, strict=True):
    options = {"is_causal": call.causal, "scale": call.scale, "enable_gqa": call.grouped}
    return attention(*call[:4], **options, backend=backend, strict=strict, return_lse=True)


def assert_right(call, out, lse, backend="sdpa"):
    torch.testing.assert_close(lse, right_lse(call), rtol=0, atol=0.06 if "sage" in backend else 0.005)
    assert relative_error(out, right_output(call)) < (0.07 if "sage" in backend else 0.005)


def off_centre(device, **options):
    call = normal_call(device, **{"shape": (1, 2, 40, 64), "keys": 420, "key_heads": 1, **options})
    return call._replace(key=call.key + 3)


@pytest.mark.parametrize("backend", WITH_MASKS + WITHOUT_MASKS)
def test_halves_of_the_keys_merge_into_the_whole(backend, device):
    first = off_centre(device)
    second = normal_call(device, (1, 2, 40, 64), 420, 1, seed=1)._replace(query=first.query)
    (out_1, lse_1), (out_2, lse_2) = ask(first, backend), ask(second, backend)  # The second goes unchecked.
    assert_right(first, out_1, lse_1, backend)
    whole = first._replace(key=torch.cat([first.key, second.key], 2), value=torch.cat([first.value, second.value], 2))
    merged = torch.lerp(out_1.float(), out_2.float(), (lse_2 - lse_1).sigmoid()[..., None])
    assert_right(whole, merged, torch.logaddexp(lse_1, lse_2), backend)


@pytest.mark.parametrize("backend", WITH_MASKS)
def test_masks_count_and_a_row_without_keys_gives_minus_infinity(backend, device):
    bias = torch.randn(1, 1, 40, 70, generator=torch.Generator().manual_seed(0)).to(device, torch.float16)
    bias[:, :, 7] = bias[..., 20:30] = -math.inf
    call = off_centre(device, keys=70, mask=bias, causal=True, scale=-0.1)
    out, lse = ask(call, backend)
    assert lse[:, :, 7].isneginf().all()
    assert_right(call, out, lse, backend)


@pytest.mark.parametrize("backend", ["auto", "sparse_triton", "comfy_kitchen"])
def test_other_backends_hand_the_call_on(backend):
    call = off_centre("cpu", keys=70)
    assert_right(call, *ask(call, backend, strict=False), "sage")


def test_a_backend_without_it_says_so(monkeypatch):
    monkeypatch.setitem(vars(BACKENDS["sdpa_flash"]), "gives_lse", False)
    call = normal_call()
    attention(*call.tensors, backend="sdpa_flash", strict=True)
    with pytest.raises(ValueError, match="gives no log-sum-exp"):
        ask(call, "sdpa_flash")


def in_bits(call, *rest, run=BACKENDS["sdpa_flash"].run):
    out = run(call, *rest)
    if call.wants_lse:
        call.lse.div_(math.log(2))
    return out


def never_filled(call, *rest, run=BACKENDS["sdpa_flash"].run):
    return run(call._replace(lse=None), *rest)


def test_what_another_backend_left_does_not_pass_for_a_log_sum_exp(monkeypatch):
    call = normal_call().with_lse()
    dispatch.attend(Request("sdpa_math"), call)
    monkeypatch.setitem(vars(BACKENDS["sdpa_flash"]), "run", never_filled)
    with pytest.raises(ValueError, match="wrong log-sum-exp"):
        dispatch.attend(Request("sdpa_flash", strict=True), call)


@pytest.mark.parametrize("run", [in_bits, never_filled])
def test_a_wrong_one_is_caught_and_costs_only_such_calls(monkeypatch, logged, run):
    monkeypatch.setitem(vars(BACKENDS["sdpa_flash"]), "run", run)
    call = normal_call()
    assert_right(call, *ask(call, "sdpa_flash", strict=False))
    assert any("sdpa_flash returned a wrong log-sum-exp" in line for line in logged())
    attention(*call.tensors, backend="sdpa_flash", strict=True)


def test_a_call_in_pieces_gives_the_same():
    call = normal_call(shape=(2, 2, 48, 64)).with_lse()
    dispatch.attend(Request("sdpa_flash"), call)
    dispatch.planned(Request("sdpa_flash"), call).max_pairs = 16 * 48
    call = normal_call(shape=(2, 2, 48, 64), seed=1).with_lse()
    assert_right(call, dispatch.attend(Request("sdpa_flash"), call), call.lse)


def test_other_ranks_no_keys_and_gradients():
    query, key, value = (x[0].float().requires_grad_() for x in normal_call().tensors)
    _, lse = attention(query, key, value, return_lse=True)
    expected = (query @ key.mT / 8).logsumexp(2)
    torch.testing.assert_close(torch.autograd.grad(lse.sum(), key), torch.autograd.grad(expected.sum(), key))
    _, lse = attention(query, key[:, :0], value[:, :0], return_lse=True)
    assert lse.tolist() == [[-math.inf] * 48] * 2


@pytest.mark.slow
def test_it_compiles_whole():
    call = normal_call()
    compiled = torch.compile(lambda *x: attention(*x, return_lse=True), fullgraph=True, backend="aot_eager")
    assert_right(call, *compiled(*call.tensors))
