"""What serves flash_ck: a wheel, the built kernels, or neither. tests/radeon runs the kernels themselves."""

import re
import shutil
import sys
import types

import pytest
import torch

from attention_pack.attention_backends import registry
from attention_pack.attention_backends.adapters import flash_attn, flash_ck
from attention_pack.kernels.composable import code_objects
from attention_pack.system import gpu
from sandbox.locations import ROOT

CUDA = torch.device("cuda", 0)
BACKEND = registry.BACKENDS["flash_ck"]
SAMPLE = ROOT / "tests/kernels/composable/samples/composable-kernel-v1.json"  # for gfx1201


@pytest.fixture
def machine(monkeypatch, tmp_path):
    def machine(arch, built, wheel=None):
        monkeypatch.setattr(torch.version, "hip", "7.1" if arch.startswith("gfx") else None)
        for adapter in (flash_attn, flash_ck):
            monkeypatch.setattr(adapter, "detect", lambda device: gpu.named(arch))
        if built:
            code_objects.store().path.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(SAMPLE, code_objects.store().path)
        (tmp_path / "flash_attn.py").write_text("raise ImportError('undefined symbol')", encoding="ascii")
        if wheel == "for another torch":
            monkeypatch.syspath_prepend(tmp_path)
        module = types.ModuleType("flash_attn")
        module.flash_attn_func = None
        module.flash_attn_interface = types.SimpleNamespace(USE_TRITON_ROCM=wheel == "triton")
        monkeypatch.setitem(sys.modules, "flash_attn", module)
        if wheel not in ("ck", "triton"):
            del sys.modules["flash_attn"]

    return machine


@pytest.mark.parametrize("wheel", [None, "triton", "for another torch"])
def test_built_kernels_serve_and_race_where_no_wheel_does(machine, wheel):
    machine("gfx1201", built=True, wheel=wheel)
    assert (BACKEND.why_unavailable(CUDA), BACKEND.competes(CUDA)) == (None, True)
    assert BACKEND.build().startswith("Composable Kernel for gfx1201, revision 0123abcd")


def test_a_wheel_comes_first_and_races_as_flash_attn(machine):
    machine("gfx1201", built=True, wheel="ck")
    assert (BACKEND.why_unavailable(CUDA), BACKEND.competes(CUDA)) == (None, False)
    assert BACKEND.build().endswith("Composable Kernel build")


@pytest.mark.parametrize(
    ("arch", "built", "reason"),
    [
        ("gfx1201", False, "not built for gfx1201.*build-ck --kernels"),
        ("gfx1100", True, "not built for gfx1100.*build-ck --kernels"),
        ("gfx1030", True, "does not support gfx1030"),
    ],
)
def test_a_radeon_without_kernels_is_told_why(machine, arch, built, reason):
    machine(arch, built)
    assert re.search(reason, BACKEND.why_unavailable(CUDA))


def test_a_geforce_is_not_told_to_build(machine):
    machine("sm89", built=True, wheel="for another torch")
    assert "flash_attn fails to import" in BACKEND.why_unavailable(CUDA)
