"""Deno's linter reads every script of web/. It knows no browser, so the scripts say `globalThis.document`."""

import os
import subprocess

from deno import find_deno_bin

from sandbox.locations import ROOT


def test_every_script_passes_the_linter(tmp_path):
    scripts = set((ROOT / "web").rglob("*.js"))
    variables = {**os.environ, "DENO_NO_UPDATE_CHECK": "1", "DENO_DIR": str(tmp_path), "NO_COLOR": "1"}
    command = [find_deno_bin(), "lint", "--no-config", "--rules-include=no-undef,eqeqeq", *scripts]
    linted = subprocess.run(command, env=variables, capture_output=True, text=True, check=False)
    assert linted.returncode == 0, linted.stderr
    assert f"Checked {len(scripts)} files" in linted.stderr
    assert [script.name for script in scripts if b"deno-lint-ignore" in script.read_bytes()] == []
