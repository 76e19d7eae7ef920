import os
import sys

import psutil
import pytest

from attention_pack.tools.flash_build.plan import Step
from attention_pack.tools.flash_build.runner import Progress, run_step

START_COMPILER = """
import subprocess, sys
compiler = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"], start_new_session=True)
print(f"[1/2] {compiler.pid}", flush=True)
compiler.wait()
"""


def test_progress_tells_each_percent_with_the_time_left_and_is_never_silent_for_long():
    said, clock = [], iter([0, 1, 60, 120, 121, 720])
    progress = Progress(said.append, clock.__next__)
    for output in (b"hipify\n", b"", b"  [10/1000] hipcc\n  [1", b"1/1000] hipcc\n", b"[110/1000] x\n"):
        progress.read(output)
    assert [line.strip() for line in said] == [
        "still at work after 1 min",
        "10/1000 files (1%) after 2 min",
        "110/1000 files (11%) after 12 min, about 89 min left",
    ]


def test_a_program_that_cannot_start_is_logged(tmp_path):
    with (tmp_path / "log").open("ab") as log:
        assert not run_step(Step("x", ("no-such-program",)), os.environ, log, print)
    assert "cannot start no-such-program" in (tmp_path / "log").read_text()


def test_an_interrupt_ends_the_compilers_too(tmp_path):
    compilers = []

    def interrupt(line):
        if "1/2" in line:
            compilers.append(psutil.Process(int((tmp_path / "log").read_text().split()[-1])))
            raise KeyboardInterrupt

    with (tmp_path / "log").open("ab") as log, pytest.raises(KeyboardInterrupt):
        run_step(Step("x", (sys.executable, "-c", START_COMPILER)), os.environ, log, interrupt)
    _, left = psutil.wait_procs(compilers, timeout=5)
    assert all(process.status() == psutil.STATUS_ZOMBIE for process in left)
