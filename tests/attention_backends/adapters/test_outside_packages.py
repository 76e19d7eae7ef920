"""The adapters of optional packages. sageattention 1 runs for real, interpreted where there is no GPU.

flash_attn, sageattention 2 and Comfy Kitchen's kernels need a GPU, so on a CPU they are stood in for by modules
with the signatures, layouts and quirks of their source.
"""

import sys
import types

import pytest
import torch

from attention_pack import attention
from attention_pack.attention_backends import status
from attention_pack.attention_backends.adapters import flash_attn
from attention_pack.attention_backends.backend import Unsupported
from attention_pack.attention_backends.call import Call
from attention_pack.attention_backends.function import unguarded
from attention_pack.attention_backends.registry import BACKENDS
from attention_pack.system import gpu
from support.calls import normal_call, right_output
from support.hard_inputs import hard_input, reference, relative_error

CPU, CUDA = torch.device("cpu"), torch.device("cuda", 0)


@pytest.fixture
def install(monkeypatch):
    def install(name, arch="sm89", **attributes):
        module = types.ModuleType(name)
        vars(module).update(attributes)
        monkeypatch.setitem(sys.modules, name, module)
        monkeypatch.setattr(torch.version, "hip", "7.1" if arch.startswith("gfx") else None)
        monkeypatch.setattr(flash_attn, "detect", lambda device: gpu.named(arch))

    return install


def let_run_here(monkeypatch, name):
    monkeypatch.setitem(vars(BACKENDS[name]), "why_not_on", lambda device: None)


def flash_attn_func(q, k, v, dropout_p=0.0, softmax_scale=None, causal=False):
    """B, N, H, D, with causality aligned to the last key."""
    seen = torch.ones(q.shape[1], k.shape[1], dtype=torch.bool).tril(k.shape[1] - q.shape[1]) if causal else None
    out = reference(*(x.transpose(1, 2) for x in (q, k, v)), seen, scale=softmax_scale, enable_gqa=True)
    return out.transpose(1, 2).to(q.dtype)


def sageattn_2(q, k, v, tensor_layout="HND", is_causal=False, sm_scale=None, return_lse=False, **kwargs):
    assert q.stride(-1) == k.stride(-1) == v.stride(-1) == 1
    assert q.shape[-1] <= 128
    turn = (lambda x: x.transpose(1, 2)) if tensor_layout == "NHD" else (lambda x: x)
    return turn(reference(*map(turn, (q, k, v)), is_causal=is_causal, scale=sm_scale, enable_gqa=True)).to(q.dtype)


def install_flash(install, arch, triton=False):
    interface = types.SimpleNamespace(USE_TRITON_ROCM=triton)
    install("flash_attn", arch, flash_attn_func=flash_attn_func, flash_attn_interface=interface)


@pytest.mark.parametrize(
    ("arch", "triton", "build", "ck_says"),
    [
        ("sm89", False, "CUDA", "is the CUDA build"),
        ("gfx1201", False, "Composable Kernel", None),
        ("gfx1201", True, "AMD Triton", "build-ck"),
    ],
)
def test_the_three_builds_of_flash_attn_are_told_apart(arch, triton, build, ck_says, install):
    install_flash(install, arch, triton)
    assert BACKENDS["flash_attn"].why_unavailable(CUDA) is None
    assert BACKENDS["flash_attn"].build().endswith(f"{build} build")
    reason = BACKENDS["flash_ck"].why_unavailable(CUDA)
    assert ck_says in reason if ck_says else reason is None


def test_the_variable_that_hides_a_composable_kernel_build_is_named(install, monkeypatch):
    monkeypatch.setenv("FLASH_ATTENTION_TRITON_AMD_ENABLE", "TRUE")
    install_flash(install, "gfx1100", triton=True)
    assert "FLASH_ATTENTION_TRITON_AMD_ENABLE=TRUE hides" in BACKENDS["flash_ck"].why_unavailable(CUDA)


def test_flash_attn_needs_ampere(install):
    install_flash(install, "sm75")
    assert "Ampere" in BACKENDS["flash_attn"].why_unavailable(CUDA)


@pytest.mark.parametrize("name", ["flash_attn", "flash_ck", "sageattention"])
def test_layout_scale_groups_and_causality_reach_the_package(name, install, monkeypatch):
    install("sageattention", sageattn=sageattn_2, sageattn_qk_int8_pv_fp16_triton=None)
    install_flash(install, "gfx1201")
    let_run_here(monkeypatch, name)
    call = normal_call(shape=(2, 4, 30, 80), key_heads=2, scale=0.3, causal=True)
    call = call._replace(query=call.query.mT.contiguous().mT)
    assert relative_error(unguarded.prepare(name, call).launch(call), right_output(call)) < 0.001
    for refused, reason in [
        (normal_call(keys=20, causal=True), "as many queries as keys"),
        (normal_call(mask=torch.ones(1, 1, 1, 48, dtype=torch.bool)), "no mask"),
        (normal_call(shape=(1, 1, 8, 320), dtype=torch.float32), "does not take fp32, and it takes head sizes up to"),
    ]:
        with pytest.raises(Unsupported, match=reason):
            unguarded.prepare(name, refused)


def test_comfy_kitchen_is_asked_whether_it_supports_the_card(install):
    install("comfy_kitchen", int8_attention=None, int8_attention_is_available=lambda device: device.index == 1)
    assert "RDNA3" in BACKENDS["comfy_kitchen"].why_unavailable(CUDA)
    assert BACKENDS["comfy_kitchen"].why_unavailable(torch.device("cuda", 1)) is None


def test_comfy_kitchen_gets_no_expanded_tensor_and_blind_rows_give_zeros(install, monkeypatch):
    def int8_attention(q, k, v, *, scale=None, attn_mask=None):
        assert all(stride > 0 for tensor in (q, k, v) for stride in tensor.stride())
        return reference(q, k, v, attn_mask | ~attn_mask.any(3, keepdim=True), scale=scale).to(q.dtype)

    install("comfy_kitchen", int8_attention=int8_attention)
    let_run_here(monkeypatch, "comfy_kitchen")
    call = normal_call(shape=(2, 2, 48, 64), scale=0.2, mask=torch.ones(1, 1, 48, 48, dtype=torch.bool).tril(-1))
    call = call._replace(key=call.key[:1].expand_as(call.key))
    assert relative_error(unguarded.prepare("comfy_kitchen", call).launch(call), right_output(call)) < 0.001


def test_an_old_comfy_kitchen_is_to_be_updated(install):
    install("comfy_kitchen")
    assert "has no int8_attention; update it" in BACKENDS["comfy_kitchen"].why_unavailable(CUDA)


@pytest.mark.parametrize("error", ["OSError('DLL load failed')", "ImportError('undefined symbol')", "SystemExit(3)"])
def test_a_package_that_is_broken_on_import_costs_only_its_own_backend(error, tmp_path, monkeypatch):
    before = {row["name"]: row["available"] for row in status.availability(CPU)}
    (tmp_path / "flash_attn.py").write_text(f"raise {error}")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "flash_attn", raising=False)
    status.forget()
    rows = {row["name"]: row for row in status.availability(CPU)}
    assert f"fails to import ({error.partition('(')[0]}" in rows["flash_attn"]["reason"]
    assert {name: row["available"] for name, row in rows.items()} == before
    call = normal_call()
    assert relative_error(attention(*call[:3], backend="flash_attn"), right_output(call)) < 0.002


@pytest.fixture
def real_sageattention(device, monkeypatch):
    backend = BACKENDS["sageattention"]
    if device.type == "cuda":
        if backend.why_unavailable(device) or not backend.is_version_1:
            pytest.skip("needs sageattention 1")
        return

    class PassesForCuda(torch.Tensor):
        is_cuda = True

    real = backend.module.sageattn

    def interpreted(query, *others, **options):
        return real(query.as_subclass(PassesForCuda), *others, **options).as_subclass(torch.Tensor)

    monkeypatch.setattr(backend.module, "sageattn", interpreted)
    let_run_here(monkeypatch, "sageattention")


@pytest.mark.usefixtures("real_sageattention")
class TestRealSageattention1:
    def test_it_is_right_and_leaves_k_alone(self, device):
        call = normal_call(device, (1, 2, 128, 64), key_heads=1, scale=0.1)
        call.key.add_(5)
        key = call.key.clone()
        out = attention(*call[:3], scale=0.1, enable_gqa=True, backend="sageattention", strict=True)
        assert 0.002 < relative_error(out, right_output(call)) < 0.03
        assert torch.equal(call.key, key)

    def test_what_it_would_get_wrong_falls_back(self, device, tap):
        launches, mask = tap("sageattention"), (torch.arange(64, device=device) < 9).view(1, 1, 1, 64)
        masked, small = normal_call(device, keys=64, mask=mask), normal_call(device, (1, 1, 64, 40))
        for call in (normal_call(device, keys=77), masked, small):
            assert relative_error(attention(*call[:4], backend="sageattention"), right_output(call)) < 0.002
        assert not launches.calls

    @pytest.mark.filterwarnings("ignore::RuntimeWarning")
    def test_its_overflow_is_caught(self, device, logged):
        call = Call(*hard_input("fp16 flat scores, v near 3000", device, (1, 1, 128, 64)))
        assert relative_error(attention(*call[:3], backend="sageattention"), right_output(call)) < 0.002
        assert "sageattention gets some of these calls wrong" in logged()[0]


def with_mask(plain, make):
    return plain._replace(mask=make(torch.arange(200, device=plain.query.device).view(1, 1, 1, 200)))


# The first three are what every one of these backends must take.
AWKWARD_CALLS = {
    "scale": lambda plain: plain._replace(scale=0.2),
    "unaligned": lambda plain: Call(*(torch.nn.functional.pad(x, (1, 7))[..., 1:65] for x in plain[:3])),
    "grouped": lambda plain: normal_call(plain.query.device, (2, 4, 200, 40), keys=77, key_heads=2),
    "expanded": lambda plain: plain._replace(key=plain.key[:1].expand_as(plain.key)),
    "causal": lambda plain: plain._replace(causal=True),
    "oblong causal": lambda plain: normal_call(plain.query.device, (2, 4, 200, 64), keys=77, causal=True),
    "padding": lambda plain: with_mask(plain, lambda place: place < 150),
    "row mask": lambda plain: with_mask(plain, lambda place: place.mT < 150),
    "bias": lambda plain: with_mask(plain, lambda place: ((place - place.mT).abs() / -64).bfloat16()),
    "odd head size": lambda plain: normal_call(plain.query.device, (1, 2, 33, 20)),
}


@pytest.mark.gpu
@pytest.mark.parametrize("label", AWKWARD_CALLS)
@pytest.mark.parametrize("name", ["comfy_kitchen", "flash_attn", "sdpa_flash", "sdpa_efficient", "sdpa_cudnn", "sdpa"])
def test_the_real_thing_takes_an_awkward_call_or_refuses_it(name, label, device):
    if reason := BACKENDS[name].why_unavailable(device):
        pytest.skip(reason)
    call = AWKWARD_CALLS[label](normal_call(device, (2, 4, 200, 64)))
    if BACKENDS[name].refusals(call):
        assert label not in list(AWKWARD_CALLS)[:3]
        return
    error = relative_error(unguarded.prepare(name, call).launch(call), right_output(call))
    assert error < (0.002 if BACKENDS[name].precision == "full" else 0.04)
