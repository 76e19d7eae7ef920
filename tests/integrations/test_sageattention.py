"""The stand-in for sageattention. The real 1.0.6 is installed here, so it is hidden where the stand-in is wanted."""

import importlib
import sys
from importlib.machinery import PathFinder

import pytest
import torch

from attention_pack.attention_backends.adapters.sparse_triton import dense_name
from attention_pack.attention_backends.guard.guarded_run import GuardedRun
from attention_pack.attention_backends.registry import BACKENDS
from attention_pack.integrations import sage_functions
from attention_pack.integrations import sageattention as stand_in
from attention_pack.system import tritons
from support.calls import normal_call, one_nan, right_output
from support.hard_inputs import relative_error

INT8 = 0.03
# Each function's arguments after q, k and v, from SageAttention 2.2's core.py.
CUDA = "tensor_layout is_causal qk_quant_gran sm_scale pv_accum_dtype smooth_k"
ARGUMENTS = {
    "sageattn": "tensor_layout is_causal sm_scale return_lse",
    "sageattn_qk_int8_pv_fp16_triton": "tensor_layout quantization_backend is_causal attn_mask sm_scale smooth_k "
    "return_lse",
    "sageattn_qk_int8_pv_fp16_cuda": f"{CUDA} smooth_v return_lse",
    "sageattn_qk_int8_pv_fp8_cuda": f"{CUDA} smooth_v return_lse",
    "sageattn_qk_int8_pv_fp8_cuda_sm90": f"{CUDA} return_lse",
}


@pytest.fixture
def _not_installed(monkeypatch):
    find_spec = PathFinder.find_spec
    monkeypatch.setattr(
        PathFinder, "find_spec", lambda name, *rest: None if "sageatt" in name else find_spec(name, *rest)
    )
    for name in [name for name in sys.modules if name.partition(".")[0] == "sageattention"]:
        monkeypatch.delitem(sys.modules, name)
    sage_functions._backend_on.cache_clear()
    yield
    stand_in.withdraw()
    sage_functions._backend_on.cache_clear()


@pytest.fixture
def sage(_not_installed):
    assert stand_in.offer()
    return importlib.import_module("sageattention")


def test_an_installed_package_is_never_hidden():
    assert (stand_in.is_installed(), stand_in.offer(), stand_in.is_offered()) == (True, False, False)


def test_it_comes_and_goes_and_is_not_taken_for_the_real_one(sage, device):
    assert sage.core.sageattn is sage.sageattn
    assert (stand_in.offer(), stand_in.is_installed()) == (True, False)
    assert "not installed" in BACKENDS["sageattention"].why_unavailable(device)
    stand_in.withdraw()
    with pytest.raises(ModuleNotFoundError):
        importlib.import_module("sageattention")


@pytest.mark.parametrize(
    ("variable", "stored", "is_wanted"),
    [
        ("", "", False),
        ("", "[]", False),
        ("", '\ufeff{"AttentionPack.Sage": true}', True),
        ("0", '{"AttentionPack.Sage": true}', False),
        ('"1" ', "{}", True),
        ("maybe", "{}", False),
    ],
)
def test_the_variable_wins_over_the_setting(variable, stored, is_wanted, tmp_path, monkeypatch):
    monkeypatch.setenv(stand_in.VARIABLE, variable)
    (settings := tmp_path / "comfy.settings.json").write_text(stored, encoding="utf-8")
    assert stand_in.wanted(settings) == is_wanted


@pytest.mark.parametrize("layout", ["HND", "NHD"])
@pytest.mark.parametrize("name", ARGUMENTS)
def test_each_function_takes_its_arguments_in_their_order(name, layout, sage, device):
    call = normal_call(device, (2, 2, 24, 64), key_heads=1, causal=True, scale=0.2)
    given = {"tensor_layout": layout, "is_causal": True, "sm_scale": 0.2, "return_lse": True}
    tensors = [tensor.transpose(1, 2) if layout == "NHD" else tensor for tensor in call.tensors]
    with GuardedRun() as run:
        arguments = *tensors, *map(given.get, ARGUMENTS[name].split())
        out, lse = run.evaluate(lambda: getattr(sage, name)(*arguments), device)
    usual = dense_name(device) if name == "sageattn" else "sage_triton"
    assert run.calls == {"sage_triton_fp8" if "fp8" in name else usual: 1}
    assert (out.shape, out.dtype, out.is_contiguous()) == (tensors[0].shape, torch.float16, True)
    assert relative_error(out.transpose(1, 2) if layout == "NHD" else out, right_output(call)) < 2 * INT8
    scores = (call.query.float() @ call.key.float().mT * 0.2).masked_fill(out.new_ones(24, 24).triu(1) > 0, -torch.inf)
    assert (lse - scores.logsumexp(3)).abs().max() < 0.1


def test_a_mask_is_obeyed_and_autocast_is_not(sage, device):
    call = normal_call(device, mask=(torch.arange(48, device=device) < 9)[None, None, None])
    with torch.autocast(device.type, torch.bfloat16):
        out = sage.sageattn(*call.tensors, attn_mask=call.mask, dropout_p=0, smooth_k=False)
    assert (out.dtype, relative_error(out, right_output(call)) < INT8) == (torch.float16, True)


@pytest.mark.parametrize("causal", [False, True])
def test_packed_sequences_see_only_their_own_keys(causal, sage, device, tap):
    queries, keys = [0, 8, 16, 16, 21], [0, 8, 16, 19, 24 + 6 * (not causal)]
    call, launches = normal_call(device, (1, 2, 22, 64), keys=30, key_heads=1), tap("sage_triton")
    ends = (torch.tensor(each, dtype=torch.int32, device=device) for each in (queries, keys))
    out = sage.sageattn_varlen(*(tensor[0].transpose(0, 1) for tensor in call.tensors), *ends, 8, 11, causal)
    assert [len(each.query) for each in launches.calls] == [2, 1]
    for number in (0, 1, 3):
        rows, columns = slice(*queries[number : number + 2]), slice(*keys[number : number + 2])
        own = call._replace(query=call.query[:, :, rows], key=call.key[:, :, columns], value=call.value[:, :, columns])
        assert relative_error(out[rows].transpose(0, 1), right_output(own._replace(causal=causal))[0]) < INT8
    assert not out[21:].any()


def test_what_it_cannot_serve_is_named(sage):
    q, ends = torch.ones(1, 1, 4, 64).half(), torch.tensor([0, 4])
    mistakes = {
        "tensor_layout": lambda: sage.sageattn(q, q, q, "BHND"),
        "four dimensions": lambda: sage.sageattn(q[0], q[0], q[0]),
        "no dropout_p": lambda: sage.sageattn(q, q, q, dropout_p=0.1),
        "no window_size": lambda: sage.sageattn(q, q, q, window_size=(2, 2)),
        "cu_seqlens_q must": lambda: sage.sageattn_varlen(q[0], q[0], q[0], ends, ends, 4, 4),
        "stand-in.*per_channel_fp8": lambda: sage.core.per_channel_fp8,
        "stand-in.*sm89_compile": lambda: importlib.import_module("sageattention.sm89_compile"),
    }
    for words, mistake in mistakes.items():
        with pytest.raises((ValueError, AttributeError, ImportError), match=words):
            mistake()
    assert getattr(sage.core, "_qattn_sm80", None) is None  # as KJNodes asks when it loads


def test_nan_never_reaches_the_caller(sage, device, tap):
    launches, call = tap(dense_name(device)), normal_call(device, (1, 1, 16, 64))
    for launches.fault in (None, None, one_nan):
        assert relative_error(sage.sageattn(*call.tensors), right_output(call)) < INT8


def test_it_launches_no_int8_where_that_may_freeze_the_gpu(sage, device, tap, monkeypatch):
    monkeypatch.setattr(tritons, "int8_hazard", lambda *_, **__: "it may freeze")
    launches, call = tap(dense_name(device)), normal_call(device)
    assert relative_error(sage.sageattn(*call.tensors), right_output(call)) < 0.002
    assert not launches.calls


def test_it_compiles_without_a_break(sage, device, tap):
    launches, call = tap(dense_name(device)), normal_call(device, (1, 1, 16, 64))
    compiled = torch.compile(sage.sageattn, backend="eager", fullgraph=True, dynamic=True)
    assert relative_error(compiled(*call.tensors), right_output(call)) < INT8
    assert len(launches.calls) == 1
