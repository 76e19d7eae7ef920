"""The verb with a real pip, on stand-in wheels. `.ci/wine` runs it on the real ones."""

import json
import os
import signal
import subprocess
import sys
import zipfile

import pytest
import torch
import triton

from attention_pack.cli import main
from attention_pack.kernels.launcher.compiler import Compiler
from attention_pack.system import gpu, state, tritons
from attention_pack.system.fingerprint import fingerprint
from sandbox.locations import ROOT
from support.machines import lay_out
from support.small_kernels import OPTIONS, SHAPE, ramp

RDNA2, GFX1170 = gpu.named("gfx1030"), gpu.named("gfx1170")
SIGNALS = ["SIGHUP", "SIGTERM", "SIGKILL"] if os.name == "posix" else ["SIGTERM"]
PIP_THAT_IS_CUT_SHORT = """
import os, pathlib, sys, tempfile
pathlib.Path(sys.argv[sys.argv.index("--target") + 1], "triton").mkdir()
tempfile.mkdtemp()
os.kill(os.getppid(), int(os.environ["SIGNAL"]))
"""


def folders():
    return [path for path in tritons.private_folder().parent.iterdir() if path.is_dir()]


@pytest.fixture
def index(tmp_path, monkeypatch):
    name = "triton_windows" if sys.platform == "win32" else "triton"
    for version in ("3.8.0", "3.9.0"):
        info = f"{name}-{version}.dist-info"
        with zipfile.ZipFile(tmp_path / f"{name}-{version}-py3-none-any.whl", "w") as wheel:
            wheel.writestr("triton/__init__.py", f"__version__ = '{version}'")
            wheel.writestr(f"{info}/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n")
            wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
            wheel.writestr(f"{info}/RECORD", "")
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_FIND_LINKS", tmp_path.as_uri())


@pytest.mark.slow
def test_it_serves_where_the_installed_one_cannot_until_it_is_removed(index, monkeypatch, capsys):
    monkeypatch.setattr(triton, "__version__", "3.9.0")
    installed, before = tritons.installed(), fingerprint(torch.device("cpu"))
    assert "private-triton" in tritons.refusal(RDNA2)
    assert main(["private-triton", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["triton"] == "3.8.0"
    assert (tritons.refusal(RDNA2), tritons.serving(RDNA2).private) == (None, True)
    assert tritons.serving(GFX1170) == tritons.installed() == installed
    assert fingerprint(torch.device("cpu")) != before

    assert main(["private-triton", "--release", "3.77"]) == 2
    assert "failed" in capsys.readouterr().err
    assert tritons.private().version == "3.8.0"
    assert main(["private-triton", "--release", "3.9"]) == 0
    assert tritons.private().version == "3.9.0"

    assert main(["private-triton", "--remove"]) == 0
    assert (tritons.private(), fingerprint(torch.device("cpu"))) == (None, before)
    assert not folders()


@pytest.mark.slow
def test_the_compile_check_takes_the_private_one_too(monkeypatch):
    private = tritons.Triton(triton.__version__, tritons.installed().folder, private=True)
    monkeypatch.setattr(tritons, "private", lambda: private)
    monkeypatch.setattr(triton, "__version__", "3.4.0")
    arguments = (torch.empty(9, dtype=torch.int64), None, 9, 0, 0.0)
    kernel = Compiler(gpu.named("gfx1100"))(ramp, (1, 1, 1), arguments, {"SHAPE": SHAPE}, OPTIONS)
    assert "gfx1100" in kernel.asm["amdgcn"]


@pytest.mark.parametrize("release", ["3.4", "newest", ""])
def test_a_release_that_cannot_serve_is_refused(release, capsys):
    assert main(["private-triton", "--release", release]) == 2
    assert "from 3.6 on" in capsys.readouterr().err


def test_a_state_folder_that_cannot_be_written(pack_home, monkeypatch, capsys):
    (pack_home / "file").touch()
    monkeypatch.setenv("ATTENTION_PACK_HOME", str(pack_home / "file"))
    assert main(["private-triton"]) == 2
    assert "Set ATTENTION_PACK_HOME" in capsys.readouterr().err


@pytest.mark.parametrize("name", SIGNALS)
def test_a_run_that_is_ended_late_leaves_no_download_for_good(name, tmp_path):
    lay_out(tmp_path, {"pip/__init__.py": "", "pip/__main__.py": PIP_THAT_IS_CUT_SHORT, "temporary/other": ""})
    lay_out(tritons.private_folder(), {"triton/__init__.py": "__version__ = '3.7.0'"})
    number = getattr(signal, name)
    variables = {"PYTHONPATH": str(tmp_path), "SIGNAL": str(int(number)), "TMPDIR": str(tmp_path / "temporary")}
    heed = (lambda: signal.signal(number, signal.SIG_DFL)) if name == "SIGHUP" else None  # also under nohup
    command = [sys.executable, ROOT, "private-triton"]
    code = subprocess.run(command, env={**os.environ, **variables}, preexec_fn=heed).returncode
    assert tritons.private().version == "3.7.0"
    if os.name == "posix":
        assert os.listdir(tmp_path / "temporary") == ["other"]
        assert name == "SIGKILL" or (code, folders()) == (128 + number, [tritons.private_folder()])
    assert main(["private-triton", "--release", "3.7"]) == 0
    assert folders() == [tritons.private_folder()]


def test_the_download_of_a_run_that_is_under_way_is_left_alone(capsys):
    folder = tritons.private_folder()
    folder.with_name(f"{folder.name}.download-1").mkdir()
    with state.locked(folder.with_name(f"{folder.name}.lock"), timeout=0):
        assert main(["private-triton", "--remove"]) == 2
    assert "Another process" in capsys.readouterr().err
    assert folders()
