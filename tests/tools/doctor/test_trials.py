"""The trials, in real child processes, on packages that are made to misbehave."""

import os
import subprocess
import sys
from dataclasses import dataclass, replace

import psutil
import pytest
import torch

import attention_pack
from attention_pack.attention_backends.registry import BACKENDS
from attention_pack.system.gpu import named
from attention_pack.tools.doctor import probes
from attention_pack.tools.doctor.diagnosis import diagnose
from attention_pack.tools.doctor.snapshot import Trials
from attention_pack.tools.doctor.trials import Runner, find_gpus, run_trials, try_backends, try_packages
from support.machines import RADEON_LINUX, changed, lay_out

pytestmark = pytest.mark.slow

SPOIL_SDPA = """
import os, torch
real = torch.nn.functional.scaled_dot_product_attention
def sdpa(*arguments, **options):
    if not torch.backends.cuda.math_sdp_enabled():
        return real(*arguments, **options) * (os.getenv("TORCH_ROCM_AOTRITON_ENABLE_EXPERIMENTAL") == "1")
    if not torch.backends.cuda.flash_sdp_enabled():
        os._exit(5)
    return real(*arguments, **options)
torch.nn.functional.scaled_dot_product_attention = sdpa
"""
SPOIL_CACHE = """
import os
from triton.runtime.interpreter import GridExecutor
def fail(*arguments, **options):
    raise ImportError("DLL load failed while importing hip_utils")
if os.listdir(os.environ["TRITON_CACHE_DIR"]):
    GridExecutor.__call__ = fail
"""


@dataclass(frozen=True)
class SomeBackends(Runner):
    names: tuple = ()

    def call(self, worker, step, function, **arguments):
        return self.names if step == "backends" else super().call(worker, step, function, **arguments)


@pytest.fixture
def plant(tmp_path, monkeypatch):
    """Lays files before the children's own packages, and keeps the children on the CPU."""
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site é"), prepend=os.pathsep)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "-1")
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    monkeypatch.delenv("TORCH_ROCM_AOTRITON_ENABLE_EXPERIMENTAL", raising=False)
    return lambda files: lay_out(tmp_path / "site é", files)


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("raise OSError('[WinError 126] no c10.dll')", "OSError: [WinError 126] no c10.dll"),
        ("import os; os.write(2, b'last words'); os._exit(3)", "last words\nthe process died with exit code 3"),
    ],
)
def test_a_torch_that_raises_or_dies(plant, source, words):
    plant({"torch/__init__.py": source})
    assert find_gpus(Runner(60)) == Trials(torch_error=words)


def test_a_time_out_is_no_fault_of_torch(plant):
    plant({"torch/__init__.py": "import time; time.sleep(600)"})
    (finding,) = diagnose(replace(RADEON_LINUX, trials=run_trials(RADEON_LINUX, Runner(1))))
    assert (finding.id, finding.evidence) == ("no-answer", "torch: no answer within 1 s")


def test_what_the_guard_set_aside_is_listed(plant, monkeypatch):
    monkeypatch.setattr(type(BACKENDS["sdpa_flash"]), "run", lambda self, call, *_: torch.zeros_like(call.query))
    attention_pack.attention(*torch.randn(3, 1, 2, 64, 64), backend="sdpa_flash")
    trials = try_backends(RADEON_LINUX, Trials(), SomeBackends(600))
    assert list(trials.set_aside) == ["sdpa_flash"]


def test_cancelling_ends_the_child(plant):
    site = plant(
        {"torch/__init__.py": "import os, time; open(__file__ + '.pid', 'w').write(str(os.getpid())); time.sleep(600)"}
    )
    marker = site / "torch/__init__.py.pid"

    def cancel(step):
        if marker.exists() and marker.read_text():
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        find_gpus(Runner(600, cancel))
    assert not psutil.pid_exists(int(marker.read_text()))


def test_a_backend_that_dies_or_lies_costs_only_its_own_row_and_aotriton_is_tried_again(plant):
    plant({"sitecustomize.py": SPOIL_SDPA})
    runner = SomeBackends(600, names=("sdpa_math", "sdpa_flash", "sdpa"))
    trials = try_backends(RADEON_LINUX, Trials(gpus=(named("gfx1100"),)), runner)
    assert [(proof.status, proof.detail) for proof in trials.proofs[:2]] == [
        ("failed", "the process died with exit code 5"),
        ("failed", "it returned zeros"),
    ]
    assert trials.proof("sdpa").works
    assert trials.needs_experimental_aotriton


def test_a_stale_cache_shows_by_a_second_try_with_an_empty_one(plant, monkeypatch):
    site = plant({"sitecustomize.py": SPOIL_CACHE, "cache/hip_utils.pyd": "old"})
    monkeypatch.setenv("TRITON_CACHE_DIR", str(site / "cache"))
    trials = try_backends(RADEON_LINUX, Trials(), SomeBackends(600, names=("fa2_triton",)))
    assert "hip_utils" in trials.proof("fa2_triton").detail
    assert trials.cured_by_empty_cache == "fa2_triton"
    assert os.listdir(site / "cache") == ["hip_utils.pyd"]


def test_what_a_compiler_prints_comes_with_the_error():
    compiler = [sys.executable, "-c", "raise SystemExit('Python.h not found')"]
    with pytest.raises(RuntimeError, match=r"^Python.h not found\s+CalledProcessError"), probes.output_in_errors():
        subprocess.check_call(compiler)


@pytest.mark.gpu
def test_a_really_damaged_cache_is_found(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    runner = SomeBackends(names=("fa2_triton",))
    assert try_backends(RADEON_LINUX, Trials(), runner).proof("fa2_triton").works
    for binary in [*tmp_path.rglob("*.cubin"), *tmp_path.rglob("*.hsaco")]:
        binary.write_bytes(b"damaged")
    assert try_backends(RADEON_LINUX, Trials(), runner).cured_by_empty_cache == "fa2_triton"


@pytest.mark.gpu
def test_a_really_broken_compiler_is_found_whatever_the_cache_holds(monkeypatch):
    monkeypatch.setenv("CC", "no-such-compiler")
    trials = try_packages(changed(RADEON_LINUX, packages={"sageattention": "1.0.6"}), Runner())
    assert (bool(trials.gpus), trials.kernel_error) == (True, "")
    assert "no-such-compiler" in trials.helper_error
