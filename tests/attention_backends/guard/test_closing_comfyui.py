"""Ctrl+C in a real ComfyUI, during a first launch."""

import os
import shutil
import signal
import time

import pytest

from attention_pack.attention_backends.guard import markers
from sandbox.comfy_server import start_server
from sandbox.prompts import sampling_prompt


@pytest.mark.slow
def test_ctrl_c_during_a_first_launch_is_no_death(tmp_path):
    hanging = sampling_prompt("flux", {"backend": "sdpa_flash"}, fault={"backend": "sdpa_flash", "fault": "hangs"})
    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job would hand on "ignore".
    try:
        with start_server(tmp_path) as server:
            server.post("/prompt", {"prompt": hanging})
            while "A backend hangs" not in server.log():
                assert not server.get("/history"), server.log()[-3000:]
                time.sleep(0.2)
            if os.name == "posix":
                server.process.send_signal(signal.SIGINT)
                server.process.wait(120)
    finally:
        signal.signal(signal.SIGINT, earlier)
    [marker] = server.home.glob("*/launching/*.json")
    shutil.copy(marker, marker.with_stem(f"{marker.stem}-again"))  # Two deaths would be a crash.
    # Windows cannot send Ctrl+C to one process, so there the server was killed.
    assert len(markers.crashes(marker.parent)) == (0 if os.name == "posix" else 2)
