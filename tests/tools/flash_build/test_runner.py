import os
import sys

import psutil
import pytest

from attention_pack.tools.flash_build.plan import Step
from attention_pack.tools.flash_build.runner import NinjaBar, run_step

START_COMPILER = """
import subprocess, sys
compiler = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"], start_new_session=True)
print(f"[1/2] {compiler.pid}", flush=True)
compiler.wait()
"""


def test_the_bar_follows_ninjas_count_wherever_its_output_is_cut(capsys):
    counts = []
    with NinjaBar() as bar:
        for output in (b"hipify\n", b"", b"  [10/1000] hipcc\n  [1", b"1/1000] hipcc\n", b"[110/1000] x\n"):
            bar.follow(output)
            counts.append(bar.n)
    assert counts == [0, 0, 10, 11, 110]
    assert "110/1000" in capsys.readouterr().err


def test_a_program_that_cannot_start_is_logged(tmp_path):
    with (tmp_path / "log").open("ab") as log:
        assert not run_step(Step("x", ("no-such-program",)), os.environ, log, print)
    assert "cannot start no-such-program" in (tmp_path / "log").read_text()


def test_an_interrupt_ends_the_compilers_too(tmp_path, monkeypatch):
    compilers = []

    def interrupt(bar, files):
        if files:
            compilers.append(psutil.Process(int((tmp_path / "log").read_text().split()[-1])))
            raise KeyboardInterrupt

    monkeypatch.setattr(NinjaBar, "update", interrupt)
    with (tmp_path / "log").open("ab") as log, pytest.raises(KeyboardInterrupt):
        run_step(Step("x", (sys.executable, "-c", START_COMPILER)), os.environ, log, print)
    _, left = psutil.wait_procs(compilers, timeout=5)
    assert all(process.status() == psutil.STATUS_ZOMBIE for process in left)
