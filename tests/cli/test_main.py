"""The command as a whole, started from a clone."""

import os
import subprocess
import sys

from sandbox.locations import ROOT


def test_a_reader_that_has_gone_causes_no_traceback(tmp_path):
    log = tmp_path / "comfyui.log"
    log.write_text("Prompt executed in 1.00 seconds\n")
    reader, writer = os.pipe()
    os.close(reader)
    with os.fdopen(writer, "wb") as closed:
        done = subprocess.run([sys.executable, ROOT, "doctor", "--log", log], stdout=closed, stderr=subprocess.PIPE)
    assert (done.returncode, done.stderr) == (141, b"")
