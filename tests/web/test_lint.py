"""Deno's linter reads every script of web/. It knows no browser, so the scripts say `globalThis.document`."""

import json
import os
import subprocess
from pathlib import Path

from deno import find_deno_bin

from sandbox.locations import ROOT


def test_every_script_passes_the_linter(tmp_path):
    scripts = set((ROOT / "web").rglob("*.js"))
    variables = {**os.environ, "DENO_NO_UPDATE_CHECK": "1", "DENO_DIR": str(tmp_path), "NO_COLOR": "1"}
    command = [find_deno_bin(), "lint", "--json", "--no-config", "--rules-include=no-undef,eqeqeq", *scripts]
    found = json.loads(subprocess.run(command, env=variables, stdout=subprocess.PIPE, check=False).stdout)
    assert found["diagnostics"] + found["errors"] == []
    assert set(map(Path, found["checked_files"])) == scripts != set()
    assert [script.name for script in scripts if b"deno-lint-ignore" in script.read_bytes()] == []
