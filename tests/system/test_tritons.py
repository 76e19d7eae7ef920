"""Which Triton each card gets, and where INT8 may run unasked."""

from dataclasses import replace

import pytest

from attention_pack.system import cards, packages, tritons
from attention_pack.system.gpu import named
from attention_pack.system.packages import TorchBuild

RDNA2 = named("gfx1030")
ROCM, CUDA = TorchBuild("2.13.0", hip="7.15"), TorchBuild("2.7.0", cuda="11.8")


@pytest.mark.parametrize(
    ("gpu", "private", "installed", "serving", "ours_may", "theirs_may"),
    [
        (RDNA2, None, "3.7.1", "3.7.1", False, False),
        (RDNA2, "3.6.0", "3.7.1", "3.6.0", True, False),
        (RDNA2, "3.8.0", "3.6.0", "3.6.0", True, True),
        (named("gfx1012"), "3.8.0", "3.4.0", "3.8.0", False, False),
        (replace(named("gfx1100"), real_arch="gfx1035"), None, "3.8.0", "3.8.0", False, False),
        (named("gfx1100"), "3.8.0", "3.6.0", "3.8.0", True, True),
        (named("sm100"), None, "3.7.1", "3.7.1", True, True),
    ],
)
def test_int8_runs_unasked_on_gfx10_only_with_the_stable_release(
    gpu, private, installed, serving, ours_may, theirs_may, monkeypatch
):
    monkeypatch.setattr(tritons, "installed", lambda: tritons.Triton(installed, None))
    monkeypatch.setattr(tritons, "private", lambda: private and tritons.Triton(private, None, private=True))
    assert tritons.serving(gpu).version == serving
    assert (tritons.int8_hazard(gpu) is None, tritons.int8_hazard(gpu, bundled=False) is None) == (ours_may, theirs_may)
    assert ours_may or "private-triton --release 3.6" in tritons.int8_hazard(gpu)


@pytest.mark.parametrize(
    ("torch", "on_windows", "on_linux", "release"),
    [
        (ROCM, ["AMD Radeon(TM) Graphics", "AMD Radeon RX 6700 XT"], [], (3, 6)),
        (CUDA, ["AMD Radeon RX 6800"], [], (3, 6)),  # ZLUDA
        (CUDA, ["AMD Radeon 680M", "NVIDIA GeForce RTX 4060 Laptop GPU"], [], (3, 8)),
        (ROCM, [], ["gfx1036", "gfx1201"], (3, 8)),
        (ROCM, [], ["gfx1035"], (3, 6)),
        (ROCM, [], ["gfx1100", "gfx1030"], (3, 6)),
        (ROCM, [], ["gfx1170"], (3, 9)),
        (CUDA, [], ["gfx1036"], (3, 8)),
        (None, [], [], (3, 8)),
    ],
)
def test_the_release_follows_the_cards_that_torch_would_use(torch, on_windows, on_linux, release, monkeypatch):
    monkeypatch.setattr(packages, "torch_build", lambda: torch)
    monkeypatch.setattr(cards, "display_adapters", lambda: [(name, "1") for name in on_windows])
    monkeypatch.setattr(cards, "kfd_targets", lambda: [([], arch) for arch in on_linux])
    assert tritons.release_for(cards.radeons_in_use()) == release
