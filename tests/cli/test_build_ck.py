"""Whole builds with real git, pip and child processes.

ROCm is stood in for by a hipcc script, and flash-attention by a small project that treats the build's variables, its
submodule and pip as upstream's setup.py does.
"""

import json
import shutil
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import pytest

from attention_pack.cli import build_ck, main
from attention_pack.system.rocm_sdks import RocmSdk
from attention_pack.system.shell import current_shell
from attention_pack.tools.doctor.snapshot import Trials
from attention_pack.tools.flash_build import plan, wheel_check
from sandbox.locations import ROOT
from support.machines import RADEON_LINUX, changed, lay_out, write_program

SETUP = """
import os, subprocess, sys
from setuptools import setup
allowed_archs = ["gfx1100", "gfx942"]
triton = os.environ["FLASH_ATTENTION_TRITON_AMD_ENABLE"] == "TRUE"
if triton:
    subprocess.run([sys.executable, "-m", "pip", "install", "--no-build-isolation", "third_party/aiter"], check=True)
elif "bdist_wheel" in sys.argv:
    assert os.environ["GPU_ARCHS"] in allowed_archs
    print("[1/2] hipcc a.hip")
    if os.getenv("FAILURE"):
        sys.exit(os.environ["FAILURE"])
    print("[2/2] hipcc b.hip")
local = os.getenv("FLASH_ATTN_LOCAL_VERSION")
modules = [] if triton else ["flash_attn_2_cuda"]
setup(name="flash_attn", version="2.8.4" + (f"+{local}" if local else ""), packages=["flash_attn"], py_modules=modules)
"""
ATTENTION = """
import os, torch
def flash_attn_func(q, k, v):
    out = torch.nn.functional.scaled_dot_product_attention(*(x.transpose(1, 2) for x in (q, k, v)))
    return out.transpose(1, 2) * float(os.getenv("GAIN", 1))
"""
AITER = {
    "setup.py": "from setuptools import setup; setup(name='aiter-stand-in', packages=['aiter.ops.triton'])",
    "aiter/ops/triton/__init__.py": "",
}
HIPCC = """
import os, sys
assert os.path.isfile(sys.argv[sys.argv.index("-c") + 1]) and os.environ["ROCM_HOME"]
sys.exit(os.getenv("HIPCC_SAYS"))
"""


def git(folder, *arguments):
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"]
    return subprocess.check_output(["git", "-C", str(folder), *identity, *arguments], text=True).strip()


def commit(folder):
    git(folder, "init", "-q")
    git(folder, "add", ".")
    git(folder, "commit", "-qm", "source")
    return git(folder, "rev-parse", "HEAD")


@pytest.fixture
def upstream(tmp_path, monkeypatch):
    monkeypatch.setenv("GIT_ALLOW_PROTOCOL", "file")
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    aiter = lay_out(tmp_path / "aiter", AITER)
    commit(aiter)
    files = {
        "setup.py": SETUP,
        "flash_attn/__init__.py": ATTENTION,
        "flash_attn/flash_attn_interface.py": "",
        "flash_attn_2_cuda.py": "",
    }
    source = lay_out(tmp_path / "upstream", files)
    git(source, "init", "-q")
    for submodule in plan.SUBMODULES.values():
        git(source, "submodule", "add", "-q", aiter.as_uri(), submodule)
    monkeypatch.setattr(plan, "UPSTREAM", source.as_uri())
    monkeypatch.setattr(plan, "PINNED_REVISION", commit(source))
    return source


@pytest.fixture
def build(tmp_path, monkeypatch, capsys, upstream):
    """Runs the command on a machine with ROCm, whose GPU is the CPU."""
    sdk = RocmSdk(
        "system",
        str(tmp_path / "rocm"),
        headers="include",
        hipcc=str(write_program(tmp_path / "rocm/bin/hipcc", HIPCC)),
    )
    snapshot = changed(RADEON_LINUX, sdks=(sdk,), python={"executable": sys.executable}, shell=current_shell())
    check_results = wheel_check.check_results
    monkeypatch.setattr(wheel_check, "check_results", lambda wheels, backend, _: check_results(wheels, backend, "cpu"))
    monkeypatch.setattr(build_ck, "gather", lambda shell: snapshot)
    monkeypatch.setattr("attention_pack.tools.flash_build.resources.free_disk", lambda folder: 1 << 40)

    def run(*arguments, gpu=True):
        monkeypatch.setattr(build_ck, "find_gpus", lambda runner: snapshot.trials if gpu else Trials())
        code = main(["build-ck", "--folder", str(tmp_path / "out"), *arguments])
        output, errors = capsys.readouterr()
        return code, json.loads(output) if "--json" in arguments else output, errors

    return run


def test_a_build_ends_with_a_checked_wheel_and_its_install_command(build):
    code, result, progress = build("--json")
    (wheel,) = result["wheels"]
    assert (code, Path(wheel).name) == (0, "flash_attn-2.8.4+ck.gfx1100.torch2.11-py3-none-any.whl")
    assert 0 < result["error"] < 0.01
    assert "install --force-reinstall --no-deps" in result["install"][0]
    assert Path(wheel).name in result["install"][0]
    assert "2/2" in progress
    assert "GPU_ARCHS=gfx1100" in Path(result["log"]).read_text(encoding="utf-8")


def test_a_wheel_that_computes_wrongly_is_not_offered(build, upstream, monkeypatch):
    monkeypatch.setenv("GAIN", "nan")
    code, text, _ = build("--source", str(upstream))
    assert code == 1
    assert "Do not install this build" in text
    assert "wrong output in float16" in text
    assert "pip install" not in text


def test_a_failed_build_names_its_cause_and_a_second_run_goes_on_in_the_same_folder(build, monkeypatch):
    monkeypatch.setenv("FAILURE", "clang++: error: unable to execute command: Killed")
    code, failed, _ = build("--json", "--arch", "gfx942", gpu=False)
    assert (code, [finding["id"] for finding in failed["findings"]]) == (1, ["build-out-of-memory"])
    assert "Its first error: clang++: error" in failed["message"]

    monkeypatch.delenv("FAILURE")
    code, result, _ = build("--json", "--arch", "gfx942", gpu=False)
    assert (code, result["error"]) == (0, None)
    assert "It has not been run" in result["message"]
    assert "Killed" in Path(failed["log"]).read_text(encoding="utf-8")


def test_the_triton_build_gives_two_wheels_and_installs_nothing(build):
    code, result, _ = build("--json", "--backend", "triton", gpu=False)
    assert (code, [Path(wheel).name.split("-")[0] for wheel in result["wheels"]]) == (
        0,
        ["aiter_stand_in", "flash_attn"],
    )
    assert "FLASH_ATTENTION_TRITON_AMD_ENABLE" in result["install"][1]
    assert not list(metadata.distributions(name="aiter-stand-in"))


def test_a_dry_run_prints_the_plan_and_writes_nothing(build, tmp_path):
    code, text, _ = build("--dry-run", "--jobs", "3")
    assert code == 0
    for words in ("GPU_ARCHS=gfx1100", "MAX_JOBS=3", plan.PINNED_REVISION, "pip wheel", "The toolchain is ready"):
        assert words in text
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("complaint", "fault"),
    [('error: "thrust/complex.h not found"', "build-no-devel"), ("error: invalid target ID 'gfx1100'", "build-trial")],
)
def test_a_compiler_that_fails_its_trial_stops_the_build_before_it_starts(
    build, tmp_path, monkeypatch, complaint, fault
):
    monkeypatch.setenv("HIPCC_SAYS", complaint)
    code, result, _ = build("--json")
    assert (code, [(finding["id"], finding["evidence"]) for finding in result["findings"]]) == (1, [(fault, complaint)])
    assert not (tmp_path / "out").exists()


def test_bad_arguments_exit_2_with_the_cause(build, tmp_path):
    (tmp_path / "out").touch()
    cases = {"not a checkout": ["--source", str(tmp_path)], "1 or more": ["--jobs", "0"], "Choose another --folder": []}
    for cause, arguments in cases.items():
        code, _, errors = build(*arguments)
        assert code == 2
        assert cause in errors


def test_an_incomplete_or_damaged_wheel_is_refused(tmp_path):
    files = lay_out(tmp_path / "files", {"flash_attn/flash_attn_interface.py": ""})
    with pytest.raises(wheel_check.BadWheel, match="no wheel that holds flash_attn_2_cuda"):
        wheel_check.check_contents([Path(shutil.make_archive(tmp_path / "wheel", "zip", files))], "ck")
    with pytest.raises(wheel_check.BadWheel, match="cannot be read"):
        wheel_check.check_contents([files / "flash_attn/flash_attn_interface.py"], "ck")


def test_an_unsupported_card_is_refused_with_what_to_use():
    done = subprocess.run([sys.executable, str(ROOT), "build-ck", "--arch", "gfx1030"], capture_output=True, text=True)
    assert done.returncode == 2
    assert "fa2_triton" in done.stderr
