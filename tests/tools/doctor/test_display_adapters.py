import json
import os

import pytest

from attention_pack.tools.doctor import display_adapters as adapters
from attention_pack.tools.doctor.display_adapters import Adapter, find_adapters, from_windows_query
from support.machines import lay_out, write_program

RADEON = {"Name": "AMD Radeon RX 7600", "DriverVersion": "32.0.1", "PNPDeviceID": r"PCI\VEN_1002&DEV_7480"}
VIRTUAL = {"Name": "Remote Display", "DriverVersion": None, "PNPDeviceID": None}


@pytest.mark.parametrize("listed", [RADEON, [VIRTUAL, RADEON]])
def test_windows_lists_one_card_or_several(listed):
    assert from_windows_query(json.dumps(listed)) == [Adapter("amd", "AMD Radeon RX 7600", "32.0.1")]


@pytest.mark.parametrize("text", ["", "Get-CimInstance : Access denied", "null", "[1]"])
def test_a_failed_query_lists_none(text):
    assert from_windows_query(text) == []


def test_linux_lists_display_devices_and_nvidia_comes_first(tmp_path, monkeypatch):
    devices = {"a": ("0x1002", "0x030000"), "audio": ("0x1002", "0x040300"), "intel": ("0x8086", "0x030000")}
    for name, (vendor, kind) in devices.items():
        lay_out(tmp_path / "bus/pci/devices" / name, {"vendor": vendor + "\n", "class": kind, "device": "0x164e"})
    program = write_program(tmp_path / "nvidia-smi", "print('NVIDIA GeForce RTX 4090, 581.57')")
    monkeypatch.setattr(adapters, "NVIDIA_SMI", os.fspath(program))
    assert find_adapters(False, tmp_path) == [
        Adapter("nvidia", "NVIDIA GeForce RTX 4090", "581.57"),
        Adapter("amd", "AMD device 0x164e"),
    ]


@pytest.mark.parametrize(
    ("name", "arch"),
    [
        ("RX 7900 XTX", "gfx1100"),
        ("RX 7800 XT", "gfx1101"),
        ("RX 6800 XT", "gfx1030"),
        ("780M", "gfx1103"),
        ("RX 6800M", "gfx1031"),
        ("Graphics", None),
    ],
)
def test_a_radeons_target_by_its_name(name, arch):
    assert Adapter("amd", f"AMD Radeon {name}").arch == arch
