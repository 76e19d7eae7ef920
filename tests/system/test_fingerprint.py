import dataclasses
import platform
import re
import sys

import pytest
import torch
import triton

from attention_pack.system import fingerprint, gpu


def test_it_names_the_software():
    found = fingerprint.fingerprint(torch.device("cpu"))
    assert (found["torch"], found["arch"], found["driver"]) == (torch.__version__, "cpu", "none")
    assert found["triton"].startswith(triton.__version__)


def test_an_amd_driver_on_linux(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "platform", "linux")
    monkeypatch.setattr(fingerprint, "AMDGPU_VERSION", tmp_path / "version")
    uncached, radeon = fingerprint.driver_version.__wrapped__, gpu.named("gfx1100")
    assert uncached(radeon) == f"Linux {platform.release()}"
    (tmp_path / "version").write_text("6.14.14\n")
    assert uncached(radeon) == "6.14.14"


@pytest.mark.parametrize(
    ("name", "version"),
    [("AMD Radeon RX 6800", "32.0.2"), ("AMD Radeon RX 6800 [ZLUDA]", "32.0.2"), ("gfx1030", "31.0.1, 32.0.2")],
)
def test_a_driver_on_windows(name, version, monkeypatch):
    adapters = [("Intel(R) UHD Graphics 770", "31.0.1"), ("AMD Radeon RX 6800", "32.0.2")]
    monkeypatch.setattr(sys, "platform", "win32")
    monkeypatch.setattr(fingerprint, "display_adapters", lambda: adapters)
    assert fingerprint.driver_version.__wrapped__(dataclasses.replace(gpu.named("gfx1030"), name=name)) == version


@pytest.mark.gpu
def test_a_real_driver_has_a_version(device):
    assert re.search(r"\d+\.\d+", fingerprint.fingerprint(device)["driver"])
