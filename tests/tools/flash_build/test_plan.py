"""What a build would do, and what stops it, on snapshots."""

import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from attention_pack.system.errors import UserError
from attention_pack.system.gpu import named
from attention_pack.system.packages import TorchBuild
from attention_pack.system.shell import current_shell
from attention_pack.tools.doctor.snapshot import Trials
from attention_pack.tools.flash_build import preflight
from attention_pack.tools.flash_build.plan import PINNED_REVISION, make_plan
from attention_pack.tools.flash_build.request import GIB, Request, choose_archs, fitting_jobs
from support.machines import DEVEL, MSVC, RADEON_LINUX, RADEON_WINDOWS, changed, lay_out

CK = Request("ck", ("gfx1201",), Path("/build"), "run", jobs=6)
TRITON = replace(CK, backend="triton")


def blockers(request, snapshot, disk=100 * GIB):
    return [finding.id for finding in preflight.check_machine(request, snapshot, disk)]


def test_the_windows_environment():
    plan = make_plan(CK, RADEON_WINDOWS)
    expected = {"GPU_ARCHS": "gfx1201", "MAX_JOBS": "6", "ROCM_HOME": DEVEL, "CC": "clang-cl", "CXX": "clang-cl"}
    expected |= {"DISTUTILS_USE_SDK": "1", "PYTHONUTF8": "1", "HIP_CLANG_PATH": DEVEL + r"\lib\llvm\bin"}
    assert plan.variables.items() >= expected.items()
    assert plan.path[:3] == (MSVC.tools, DEVEL + r"\lib\llvm\bin", DEVEL + r"\bin")
    assert plan.script(RADEON_WINDOWS.shell)[0] == f'call "{MSVC.vcvars}"'


def test_what_a_launcher_set_cannot_spoil_the_build():
    launcher = {
        "FLASH_ATTENTION_TRITON_AMD_ENABLE": "TRUE",
        "GPU_ARCHS": "native",
        "HIP_PATH": "old",
        "PYTORCH_NVCC": "sccache hipcc",
    }
    environment = make_plan(CK, changed(RADEON_WINDOWS, environment=launcher)).environment(
        {**launcher, "OPT_DIM": "64"}
    )
    assert [environment.get(name) for name in (*launcher, "OPT_DIM")] == ["FALSE", "gfx1201", DEVEL, None, "64"]


def test_linux_keeps_its_own_compilers():
    plan = make_plan(replace(CK, archs=("gfx1100", "gfx942")), RADEON_LINUX)
    assert not {"CC", "CXX", "DISTUTILS_USE_SDK"} & plan.variables.keys()
    assert (plan.variables["GPU_ARCHS"], plan.vcvars) == ("gfx1100;gfx942", None)


def test_the_triton_build_makes_two_wheels_and_keeps_the_users_triton():
    plan = make_plan(TRITON, RADEON_WINDOWS)
    expected = {
        "FLASH_ATTENTION_TRITON_AMD_ENABLE": "TRUE",
        "ENABLE_CK": "0",
        "PREBUILD_KERNELS": "0",
        "AITER_USE_SYSTEM_TRITON": "1",
    }
    assert plan.variables.items() >= expected.items()
    assert [Path(step.command[-1]).name for step in plan.steps if "wheel" in step.command] == ["src", "aiter"]


def test_only_our_own_source_is_fetched_and_checked_out():
    assert any(PINNED_REVISION in step.command for step in make_plan(CK, RADEON_LINUX).steps)
    assert all(step.command[0] != "git" for step in make_plan(replace(CK, checkout=Path("/mine")), RADEON_LINUX).steps)


@pytest.mark.parametrize(("gibibytes", "cores", "jobs"), [(0, 8, 1), (13, 16, 4), (120, 16, 16)])
def test_jobs_fit_memory_and_cores(gibibytes, cores, jobs):
    assert fitting_jobs(gibibytes * GIB, cores) == jobs


def test_the_card_is_chosen_over_the_processors_graphics():
    snapshot = changed(RADEON_WINDOWS, trials={"gpus": (replace(named("gfx1036"), integrated=True), named("gfx1100"))})
    assert choose_archs("ck", None, snapshot) == ("gfx1100",)
    assert choose_archs("ck", " GFX1201; gfx90a:xnack-,gfx1201,", snapshot) == ("gfx1201", "gfx90a")
    assert choose_archs("triton", "gfx1030", snapshot) == ("gfx1030",)


@pytest.mark.parametrize(
    ("arch", "cause"),
    [
        ("gfx1030", "does not support gfx1030.*fa2_triton.*--backend triton"),
        ("gfx1100,gfx1103", "does not support gfx1103"),
        ("sm89", "NVIDIA"),
        ("7900xtx", "not a GPU target"),
        ("", "not a GPU target"),
        (None, "--arch"),
    ],
)
def test_a_card_that_cannot_be_built_for_is_refused(arch, cause):
    with pytest.raises(UserError, match=cause):
        choose_archs("ck", arch, changed(RADEON_LINUX, trials=Trials()))


@pytest.mark.parametrize(
    ("changes", "ck", "triton"),
    [
        ({}, [], []),
        ({"torch": TorchBuild("2.12.0", cuda="13.0")}, ["build-torch-not-rocm"], ["build-torch-not-rocm"]),
        ({"trials": Trials(torch_error="x")}, ["torch-broken"], ["torch-broken"]),
        ({"packages": {"ninja": None}}, ["build-packages"], []),
        ({"packages": {"triton-windows": None}}, [], ["triton-missing"]),
        ({"programs": {"git": None}}, ["build-no-git"], ["build-no-git"]),
        ({"sdks": ()}, ["build-no-devel"], []),
        ({"python": {"libs": False}}, ["python-headers"], []),
        ({"python": {"path_file": "python312._pth"}}, ["build-embedded-path"], []),
        ({"windows_tools": {"msvc": None}}, ["msvc-missing"], []),
        ({"windows_tools": {"msvc": replace(MSVC, version="14.42.1")}}, ["build-msvc-old"], []),
        ({"windows_tools": {"long_paths": False}}, ["build-long-paths"], []),
    ],
)
def test_each_backend_is_stopped_only_by_what_it_needs(changes, ck, triton):
    snapshot = changed(RADEON_WINDOWS, **changes)
    assert (blockers(CK, snapshot), blockers(TRITON, snapshot)) == (ck, triton)


def test_the_command_for_the_portable_python_adds_the_generators_folder(tmp_path):
    path_file = lay_out(tmp_path, {"python312._pth": ".\nimport site"}) / "python312._pth"
    python = {"executable": sys.executable, "path_file": str(path_file)}
    snapshot = changed(RADEON_LINUX, python=python, shell=current_shell("cmd" if os.name == "nt" else "sh"))
    subprocess.run(list(preflight.check_machine(CK, snapshot, 100 * GIB))[-1].commands[0], shell=True, check=True)
    lines = path_file.read_text().splitlines()
    assert lines[:2] == [".", "import site"]
    assert "build-embedded-path" not in blockers(CK, changed(snapshot, python={"search_path": tuple(lines)}))


def test_the_torch_to_install_is_for_the_card_that_is_built_for():
    (finding,) = preflight.check_machine(CK, changed(RADEON_LINUX, torch=None, adapters=(), trials=Trials()), 100 * GIB)
    assert "torch[device-gfx1201]" in finding.commands[0]


def test_the_folder_needs_room_and_a_plain_name():
    assert blockers(CK, RADEON_LINUX, disk=GIB) == ["build-disk"]
    assert blockers(replace(CK, folder=Path("/my builds")), RADEON_LINUX) == ["build-path"]
    accented = replace(CK, folder=Path("/zoë"))
    assert (blockers(accented, RADEON_LINUX), blockers(accented, RADEON_WINDOWS)) == ([], ["build-path"])


@pytest.mark.parametrize(
    ("files", "evidence"),
    [
        ({"build/fmha_fwd_d64_gfx12.cpp": ""}, []),
        ({"setup.py": 'allowed_archs = ["native", "gfx942"]  # 32767'}, ["its setup.py does not allow gfx1201"]),
        ({"setup.py": ""}, ["its last step would pass Windows' limit on a command's length"]),
        ({"build/fmha_fwd_d64_gfx11.cpp": ""}, ["gfx11"]),
    ],
)
def test_a_users_checkout(tmp_path, monkeypatch, files, evidence):
    monkeypatch.setattr(preflight, "_setuptools_shortens_links", lambda: False)
    good = {"flash_attn/flash_attn_interface.py": "", "setup.py": 'allowed_archs = ["gfx1201"]  # 32767'}
    request = replace(CK, checkout=lay_out(tmp_path, good | files))
    assert [finding.evidence for finding in preflight.check_checkout(request, RADEON_WINDOWS)] == evidence
