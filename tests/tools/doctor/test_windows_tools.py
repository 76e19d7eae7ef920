import struct

import pytest

from attention_pack.tools.doctor import windows_tools
from attention_pack.tools.doctor.windows_tools import Library, find_windows_tools, parse_variables
from support.machines import lay_out

STUDIO = "Microsoft Visual Studio"


def dll(major, minor):
    return b"MZ" + bytes(99) + struct.pack("<IIII", 0xFEEF04BD, 0x10000, major << 16 | minor, 0)


def toolset(folder, version, parts=("bin/Hostx64/x64/cl.exe", "include/vcruntime.h")):
    return lay_out(folder / "VC/Tools/MSVC" / version, dict.fromkeys(parts, ""))


@pytest.fixture
def environment(tmp_path, monkeypatch):
    monkeypatch.setattr(windows_tools, "_registry", lambda key, name: "")
    folders = {"PROGRAMFILES": "Program Files", "PROGRAMFILES(X86)": "Program Files (x86)", "SYSTEMROOT": "Windows"}
    return {name: str(tmp_path / folder) for name, folder in folders.items()}


def test_the_newest_complete_msvc_and_windows_sdk(tmp_path, environment):
    toolset(tmp_path / "Program Files (x86)" / STUDIO / "2019/BuildTools", "14.29.30133")
    community = tmp_path / "Program Files" / STUDIO / "2022/Community"
    newest = toolset(community, "14.44.35207")
    toolset(community, "14.50.1", parts=["bin/Hostx64/x64/cl.exe"])
    kits = {f"Include/{version}/ucrt/stdlib.h": "" for version in ("10.0.9999.0", "10.0.26100.0")}
    lay_out(tmp_path / "Program Files (x86)/Windows Kits/10", kits)
    tools = find_windows_tools(environment, [])
    assert (tools.msvc.tools, tools.windows_sdk) == (str(newest / "bin/Hostx64/x64"), "10.0.26100.0")
    assert tools.msvc.vcvars == str(community / "VC/Auxiliary/Build/vcvars64.bat")


def test_the_open_prompts_msvc_wins(tmp_path, environment):
    toolset(tmp_path / "Program Files" / STUDIO / "2022/Community", "14.44.35207")
    toolset(tmp_path / "other", "14.43.1")
    assert find_windows_tools({**environment, "VCINSTALLDIR": str(tmp_path / "other/VC")}, []).msvc.version == "14.43.1"


def test_pythons_own_runtime_hides_the_systems(tmp_path, environment):
    system = lay_out(tmp_path / "Windows/System32", {"msvcp140.dll": dll(14, 44), "vcruntime140.dll": dll(14, 44)})
    python = lay_out(tmp_path / "python_embeded", {"vcruntime140.dll": dll(14, 38)})
    tools = find_windows_tools(environment, [python])
    assert tools.runtime == (
        Library(str(system / "msvcp140.dll"), (14, 44)),
        Library(str(python / "vcruntime140.dll"), (14, 38)),
        Library(str(system / "vcruntime140_1.dll"), None),
    )
    assert (tools.msvc, tools.windows_sdk) == (None, None)


def test_the_variables_of_a_prompt():
    assert parse_variables("=C:=C:\\\nPath=C:\\Zoë\nFLAGS=a=b\nnoise") == {"PATH": "C:\\Zoë", "FLAGS": "a=b"}
