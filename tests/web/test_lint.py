"""Deno's linter reads each script of web/, except those that the first release had."""

import os
import subprocess

from deno import find_deno_bin

from sandbox.locations import ROOT

FIRST_RELEASE = {
    *("backend_list", "benchmark_chart", "benchmark_node", "clipboard", "doctor_node", "dom", "extension", "format"),
    *("node_display", "panel", "run_results", "selector_node", "server", "toasts", "tuner"),
}


def test_the_scripts_that_were_added_since_pass_the_linter(tmp_path):
    added = [path for path in (ROOT / "web").rglob("*.js") if path.stem not in FIRST_RELEASE]
    assert added
    variables = {**os.environ, "DENO_NO_UPDATE_CHECK": "1", "DENO_DIR": str(tmp_path), "NO_COLOR": "1"}
    command = [find_deno_bin(), "lint", "--no-config", "--rules-include=no-undef,eqeqeq", *added]
    linted = subprocess.run(command, env=variables, capture_output=True, text=True, check=False)
    assert linted.returncode == 0, linted.stderr
