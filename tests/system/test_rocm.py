"""Finding ROCm and supplying Triton's needs, on folders laid out like the real wheels."""

import functools
import logging
import os
import sys
import sysconfig
import types
from pathlib import Path

import pytest

from attention_pack.system import packages, rocm
from attention_pack.system.rocm_sdks import find_sdks
from support.machines import distribution, lay_out

CLANG = "lib/llvm/bin/clang-cl.exe"
SDK = {"include/hip/hip_runtime.h": "", "bin/amdhip64_7.dll": "", CLANG: ""}
HIP_SDK = {
    "include/hip/hip_runtime.h": "",
    "include/hip/hip_version.h": "#define HIP_VERSION_MAJOR 6\n#define HIP_VERSION_MINOR 4\n",
    "bin/amdhip64_6.dll": "",
    "bin/clang-cl.exe": "",
}
# What tells the releases of triton-windows apart.
POST25 = {"triton/__init__.py": "", "triton/runtime/build.py": "tcc.exe"}
POST26 = {**POST25, "triton/runtime/build.py": "_rocm_sdk_core"}
NEWEST = {
    **POST26,
    "triton/backends/amd/include/hip/hip_runtime.h": "",
    "triton/backends/amd/driver.py": '"amdhip64" in os.path.basename(path)',
}


@pytest.fixture
def site(tmp_path, monkeypatch):
    """A ROCm torch's site-packages, in a clean environment."""
    site = lay_out(tmp_path / "Zoë's ai/site-packages", {"torch/version.py": "__version__ = '2.11.0'\nhip = '7.2'\n"})
    monkeypatch.setattr(os, "environ", {"PROGRAMFILES": str(tmp_path / "Program Files")})
    monkeypatch.setattr(packages, "module_path", lambda name: site / name if (site / name).exists() else None)
    monkeypatch.setattr(sysconfig, "get_path", lambda name: str(site))
    for module in ("triton.backends.amd.driver", "triton.runtime.build"):
        monkeypatch.setitem(sys.modules, module, types.SimpleNamespace())
    return site


def pip_rocm(site, part="core"):
    lay_out(site, {"rocm_sdk/__init__.py": "", **distribution("rocm", "7.14.0")})
    return lay_out(site / f"_rocm_sdk_{part}", SDK)


def hip_sdk(version="6.4"):
    return lay_out(Path(os.environ["PROGRAMFILES"], "AMD/ROCm", version), HIP_SDK)


def test_pips_rocm_comes_first_then_the_named_one_then_the_newest(site, tmp_path):
    old, new, named = hip_sdk("6.4"), hip_sdk("6.10"), lay_out(tmp_path / "named", HIP_SDK)
    core, devel = pip_rocm(site), pip_rocm(site, "devel")
    sdks = find_sdks({**os.environ, "HIP_PATH": f"{named}{os.sep}", "ROCM_PATH": str(tmp_path / "gone")}, windows=True)
    assert [sdk.root for sdk in sdks] == list(map(str, [devel, core, named, new, old]))
    assert (sdks[2].source, sdks[2].version, sdks[2].clang) == ("HIP SDK", "6.4", str(named / "bin/clang-cl.exe"))


def test_post25_gets_the_compiler_and_the_headers_and_the_user_is_told(site, caplog):
    core = pip_rocm(lay_out(site, POST25))
    with caplog.at_level(logging.INFO):
        supplied = rocm.supply(windows=True)
    assert supplied == {"CC": str(core / CLANG), "ROCM_HOME": str(core)}
    assert os.environ.items() >= supplied.items()
    assert f"CC={core / CLANG}" in caplog.text


def test_post26_gets_only_the_headers(site):
    core = pip_rocm(lay_out(site, POST26))
    assert rocm.supply(windows=True) == {"ROCM_HOME": str(core)}


def test_the_newest_gets_nothing_beside_pips_rocm(site):
    pip_rocm(lay_out(site, NEWEST))
    hip_sdk()
    assert rocm.supply(windows=True) == {}
    assert not {"CC", "ROCM_HOME", rocm.SUPPLIED_VARIABLE} & os.environ.keys()


def test_without_pips_rocm_the_hip_sdk_serves(site):
    lay_out(site, NEWEST)
    root = hip_sdk()
    expected = {"CC": root / "bin/clang-cl.exe", "ROCM_HOME": root, "TRITON_LIBHIP_PATH": root / "bin/amdhip64_6.dll"}
    assert rocm.supply(windows=True) == {name: str(path) for name, path in expected.items()}


def test_a_users_setting_is_never_overridden(site):
    core = pip_rocm(lay_out(site, POST25))
    os.environ["CC"] = "my-clang"
    assert rocm.supply(windows=True) == {"ROCM_HOME": str(core)}
    assert os.environ["CC"] == "my-clang"


def test_a_child_process_knows_what_its_parent_supplied(site):
    pip_rocm(lay_out(site, POST25))
    first = rocm.supply(windows=True)
    assert first
    assert rocm.supply(windows=True) == first


def test_a_triton_that_is_already_imported_hears_of_it(site):
    core = pip_rocm(lay_out(site, POST25))
    driver, build = sys.modules["triton.backends.amd.driver"], sys.modules["triton.runtime.build"]
    driver.include_dirs = ["own", "old SDK"]
    build.get_cc = functools.lru_cache(lambda: os.environ.get("CC", "tcc"))
    assert build.get_cc() == "tcc"
    rocm.supply(windows=True)
    assert (driver.include_dirs, build.get_cc()) == (["own", str(core / "include"), "old SDK"], str(core / CLANG))


def test_a_cuda_torch_is_left_alone(site):
    pip_rocm(lay_out(site, {**POST25, "torch/version.py": "cuda = '13.0'\nhip: Optional[str] = None\n"}))
    assert rocm.supply(windows=True) == {}


def test_linux_with_no_compiler_gets_rocms_clang(site):
    lay_out(site, {**NEWEST, "rocm_sdk/__init__.py": ""})
    core = lay_out(site / "_rocm_sdk_core", {"lib/libamdhip64.so.7": "", "lib/llvm/bin/clang": ""})
    os.environ["PATH"] = str(site)
    assert rocm.supply(windows=False) == {"CC": str(core / "lib/llvm/bin/clang")}
