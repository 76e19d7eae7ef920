import json
import subprocess
import sys

import pytest

from sandbox.locations import ROOT

pytestmark = pytest.mark.slow


def test_each_backend_is_timed_beside_the_default_and_the_guard_beside_none(tmp_path):
    figures = tmp_path / "figures.json"
    options = ["--tiny", "--models", "flux", "--backends", "sdpa", "--guard-cost-of", "sdpa", "--json", figures]
    subprocess.run([sys.executable, ROOT / "scripts" / "sampling_figures.py", *options], check=True)
    rows = json.loads(figures.read_text(encoding="utf-8"))["models"]["flux"]["rows"]
    assert list(rows) == ["default", "sdpa"]
    assert list(rows["sdpa"]["calls"]) == ["sdpa"]
    assert rows["sdpa"]["latent_error"] < 0.05
    guarded, bare = (rows["sdpa"]["all_guard_seconds"][name] for name in ("guarded", "bare"))
    costs = sorted(one / other - 1 for one, other in zip(guarded, bare, strict=True))
    assert costs[1] <= rows["sdpa"]["guard_cost"] <= costs[-2]
