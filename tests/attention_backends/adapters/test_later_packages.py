"""FlashAttention 3 and 4, xformers and SageAttention 3.

Their kernels need a GPU, so on a CPU each is stood in for by an installed package with the signatures, layouts and
quirks of its source.
"""

import sys
from types import SimpleNamespace

import pytest
import torch

from attention_pack import attention
from attention_pack.attention_backends import registry, status
from attention_pack.attention_backends.adapters import flash_attn_3, flash_attn_4, sageattention_3
from attention_pack.attention_backends.registry import BACKENDS
from attention_pack.system import gpu
from attention_pack.system.errors import UserError
from attention_pack.tools.harness.machine import unavailable
from support.calls import normal_call, right_output
from support.hard_inputs import relative_error
from support.machines import distribution, lay_out

CUDA = torch.device("cuda", 0)
EXACT = """
from support.hard_inputs import reference
def exact(q, k, v, **options):  # B, N, H, D
    assert all(x.stride(-1) == 1 for x in (q, k, v)) and q.shape[-1] % 8 == 0
    return reference(*(x.transpose(1, 2) for x in (q, k, v)), **options).transpose(1, 2).to(q.dtype)
"""
FLASH_3 = """
def flash_attn_func(q, k, v, softmax_scale=None, causal=False, qv=None):
    return exact(q, k, v, scale=softmax_scale, is_causal=causal, enable_gqa=True)
"""
FLASH_4 = """
def flash_attn_func(q, k, v, qv=None, gather_kv_indices=None, softmax_scale=None, causal=False):
    return exact(q, k, v, scale=softmax_scale, is_causal=causal, enable_gqa=True), None
"""
XFORMERS = """
from types import SimpleNamespace as Bag
fmha = Bag(Inputs=lambda query, key, value, scale=None: Bag(query=query))
MemoryEfficientAttentionFlashAttentionOp = (Bag(supports=lambda inputs: inputs.query.shape[-1] % 8 == 0), None)
MemoryEfficientAttentionCutlassOp = MemoryEfficientAttentionCkOp = (Bag(supports=lambda inputs: False), None)
class LowerTriangularMask: pass
def memory_efficient_attention(query, key, value, attn_bias=None, p=0.0, scale=None):
    return exact(query, key, value, scale=scale, is_causal=isinstance(attn_bias, LowerTriangularMask))
"""
SAGE_3 = """
import torch
def fp4(x):
    levels, blocks = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6]), x.float().unflatten(-1, (-1, 16))
    step = blocks.abs().amax(-1, True) / 6
    return (levels[((blocks / step).abs()[..., None] - levels).abs().argmin(-1)] * blocks.sign() * step).flatten(-2)
def sageattn3_blackwell(q, k, v, attn_mask=None, is_causal=False, per_block_mean=True, **kwargs):
    assert q.shape[1] == k.shape[1] and q.shape[-1] in (64, 128)
    k -= k.mean(dim=-2, keepdim=True)
    return reference(fp4(q), fp4(k), fp4(v), is_causal=is_causal).to(q.dtype)
"""
PACKAGES = {
    "flash_attn_3": ("flash_attn_3", {"flash_attn_interface.py": EXACT + FLASH_3}, "sm90"),
    "flash_attn_4": ("flash-attn-4", {"flash_attn/cute/__init__.py": EXACT + FLASH_4}, "sm100"),
    "xformers": ("xformers", {"xformers/__init__.py": "", "xformers/ops.py": EXACT + XFORMERS}, "sm89"),
    "sageattention_3": ("sageattn3", {"sageattn3.py": EXACT + SAGE_3}, "sm120"),
}
MODULES = ("flash_attn_interface", "flash_attn", "flash_attn.cute", "xformers", "xformers.ops", "mslk", "sageattn3")
every_backend = pytest.mark.parametrize("name", PACKAGES)


@pytest.fixture
def install(tmp_path, monkeypatch):
    def install(name, arch=None, **more_files):
        package, files, usual_arch = PACKAGES[name]
        monkeypatch.syspath_prepend(lay_out(tmp_path, files | distribution(package, "9.9") | more_files))
        for adapter in (flash_attn_3, flash_attn_4, sageattention_3):
            monkeypatch.setattr(adapter, "detect", lambda device: gpu.named(arch or usual_arch))
        monkeypatch.setitem(vars(BACKENDS["xformers"]), "why_not_on", lambda device: None)
        status.forget()

    real = {module: sys.modules.pop(module) for module in MODULES if module in sys.modules}
    yield install
    for module in MODULES:
        sys.modules.pop(module, None)
    sys.modules.update(real)


def attend(name, call):
    options = {"is_causal": call.causal, "scale": call.scale, "enable_gqa": True}
    return attention(*call.tensors, call.mask, **options, backend=name, strict=True)


def assert_right(name, call):
    before = [tensor.clone() for tensor in call.tensors]
    assert relative_error(attend(name, call), right_output(call)) < (0.3 if name == "sageattention_3" else 0.002)
    assert all(map(torch.equal, before, call.tensors))


@every_backend
def test_layout_scale_groups_and_causality_reach_the_package_under_the_guard(name, install):
    install(name)
    call = normal_call(shape=(2, 4, 96, 64), key_heads=4 if name == "xformers" else 2, scale=0.05, causal=True)
    assert_right(name, call._replace(query=call.query.mT.contiguous().mT, key=call.key + 1))
    assert_right(name, normal_call(shape=(1, 2, 200, 128), keys=256))
    assert BACKENDS[name].build() == f"{PACKAGES[name][0]} 9.9"


@every_backend
def test_what_it_cannot_take_is_refused_before_the_launch(name, install):
    install(name)
    refused = {
        "no mask": normal_call(mask=torch.ones(1, 1, 1, 48, dtype=torch.bool)),
        "as many queries as keys": normal_call(keys=20, causal=True),
        "head size": normal_call(shape=(1, 1, 8, 20)),
    }
    if name == "xformers":
        refused["grouped heads"] = normal_call(shape=(1, 4, 8, 64), key_heads=2)
    if name == "flash_attn_4":
        refused["up to 128"] = normal_call(shape=(1, 1, 8, 160))
    for reason, call in refused.items():
        with pytest.raises(UserError, match=reason):
            attend(name, call)


@pytest.mark.parametrize(
    ("name", "arch"), [("flash_attn_3", "sm120"), ("flash_attn_4", "gfx1201"), ("sageattention_3", "sm100")]
)
def test_another_gpu_is_refused(name, arch, install):
    install(name, arch)
    assert "it needs a" in BACKENDS[name].why_unavailable(CUDA)


def test_a_broken_outer_package_is_a_reason(install):
    install("flash_attn_4", **{"flash_attn/__init__.py": "raise OSError('DLL load failed')"})
    assert "flash_attn fails to import (OSError" in BACKENDS["flash_attn_4"].why_unavailable(CUDA)


def test_the_cute_folder_of_flash_attn_2_is_not_version_4(install, monkeypatch):
    install("flash_attn_4")
    monkeypatch.setitem(vars(BACKENDS["flash_attn_4"]), "distribution", "flash-attn-5")
    assert BACKENDS["flash_attn_4"].why_unavailable(CUDA) == "the flash-attn-5 package is not installed"


def test_an_xformers_built_for_another_cuda_says_so(install):
    install("xformers", **{"xformers/__init__.py": "_has_cpp_library = False"})
    assert "its extension does not load" in BACKENDS["xformers"].why_unavailable(CUDA)


@pytest.mark.parametrize("has_mslk", [True, False])
def test_xformers_0_0_36_needs_no_extension_but_mslk(has_mslk, install):
    mslk = {"mslk.py": EXACT + XFORMERS} if has_mslk else {}
    ops = "fmha = None\ntry:\n    from mslk import *\nexcept ImportError:\n    pass"
    install("xformers", **mslk, **{"xformers/__init__.py": "_has_cpp_library = False", "xformers/ops.py": ops})
    if has_mslk:
        assert_right("xformers", normal_call())
    else:
        assert "install the mslk" in BACKENDS["xformers"].why_unavailable(CUDA)


def test_xformers_that_is_turned_off_stays_unimported_until_it_is_named(install, monkeypatch):
    install("xformers")
    monkeypatch.setitem(sys.modules, "comfy.cli_args", SimpleNamespace(args=SimpleNamespace(disable_xformers=True)))
    monkeypatch.setitem(vars(BACKENDS["xformers"]), "competes", lambda device: True)
    cpu = torch.device("cpu")
    [row] = (row for row in status.availability(cpu) if row["name"] == "xformers")
    assert row["available"]
    assert "--disable-xformers" in row["only_by_name"]
    assert "--disable-xformers" in unavailable(cpu)["xformers"]
    for choice in ("auto", "auto_quantized", "flash_ck"):
        attention(*normal_call().tensors, backend=choice)
    assert "xformers" not in sys.modules
    assert "xformers" not in unavailable(cpu, named=["xformers"])
    assert_right("xformers", normal_call())


def test_auto_may_pick_the_exact_ones_and_never_fp4(monkeypatch):
    monkeypatch.setattr("attention_pack.attention_backends.backend.detect", lambda device: gpu.named("sm120"))
    for quantized in (False, True):
        names = {backend.name for backend in registry.contenders(CUDA, quantized)}
        assert names & set(PACKAGES) == {"flash_attn_3", "flash_attn_4", "xformers"}


@pytest.mark.gpu
@every_backend
@pytest.mark.parametrize("size", [64, 128])
def test_the_real_thing(name, size, device):
    if reason := BACKENDS[name].why_unavailable(device):
        pytest.skip(reason)
    assert_right(name, normal_call(device, (2, 4, 1200, size), keys=1100))
    assert_right(name, normal_call(device, (1, 2, 256, size), scale=0.05, causal=True))
