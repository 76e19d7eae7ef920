"""One line has several causes, which the log's header and the error's stack tell apart.

The logs have the form of those in public issues of ComfyUI, ComfyUI-Zluda and TheRock. Paths and numbers are made up.
"""

import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from attention_pack.tools.doctor.faults import FAULTS
from attention_pack.tools.doctor.logs import examine_log, sightings
from support.comfy_logs import crash, error_report, failed_run
from support.machines import RADEON_WINDOWS

ROCM = "pytorch version: 2.12.0+rocm7.14.0\nAMD arch: gfx1100\nDevice: cuda:0 AMD Radeon RX 7900 XT : native\n"
CUDA = "pytorch version: 2.10.0+cu130\nDevice: cuda:0 NVIDIA GeForce RTX 5090 : cudaMallocAsync\n"
ZLUDA = "pytorch version: 2.7.0+cu118\nDevice: cuda:0 AMD Radeon RX 9070 XT [ZLUDA] : native\n"
LAST_LINE = "\nCompile with `TORCH_USE_HIP_DSA` to enable device-side assertions."
BARE_INVALID = "CUDA error: invalid argument"
INVALID = f"{BARE_INVALID}\nSearch for `hipErrorInvalidValue' in the documentation for more information.{LAST_LINE}"
NO_IMAGE = f"CUDA error: no kernel image is available for execution on the device{LAST_LINE}"
NO_RADEON = r"TRITON_OVERRIDE_ARCH must have the form ^sm(\d+)$"
FULL = "Allocation on device \nThis error means you ran out of memory on your GPU."
SAMPLING = ["execution.py:execute", "comfy/sample.py:sample"]
SDPA = "comfy/ldm/modules/attention.py:attention_pytorch"
BASIC = "comfy/ldm/modules/attention.py:attention_basic"
ENCODING = ["execution.py:execute", "comfy/sd.py:encode_from_tokens", "comfy/text_encoders/llama.py:forward"]
LOADING = ["comfy/model_management.py:load_models_gpu", "comfy/model_patcher.py:load"]
READING = ["nodes.py:load_clip", "comfy/utils.py:load_torch_file", "torch/storage.py:__getitem__"]


def zluda_start(line):
    test = "  ::  Triton test failed: Triton Error [HIP]:  Code: 209, Messsage: no kernel image is available\n"
    return f"  ::  Detected GPU via Windows registry: AMD Radeon RX 9070 XT\n  ::  {line}\n{test}{ZLUDA}"


LOGS = [
    (ROCM + failed_run(INVALID, *SAMPLING, SDPA), ["sdpa-kernels-missing"]),
    (failed_run(INVALID, *ENCODING, SDPA), ["sdpa-kernels-missing"]),
    (error_report(BARE_INVALID, *SAMPLING, SDPA), ["sdpa-kernels-missing"]),
    (ROCM + failed_run(INVALID, *SAMPLING, *LOADING), ["hip-invalid-value"]),
    (CUDA + failed_run(BARE_INVALID, *SAMPLING, SDPA), ["attention-error"]),
    (CUDA + failed_run(BARE_INVALID + LAST_LINE, *SAMPLING, SDPA), ["attention-error"]),
    (CUDA + failed_run(BARE_INVALID + LAST_LINE, *SAMPLING), ["gpu-error"]),
    (f"  ::  Triton test failed: {NO_RADEON}\n{ZLUDA}", ["zluda-nvidia-triton"]),
    (f"Triton test failed: {NO_RADEON}", ["zluda-nvidia-triton"]),
    (CUDA + failed_run(NO_RADEON, *SAMPLING, "sageattention/core.py:sageattn"), ["triton-stray-target"]),
    (ROCM + crash(*SAMPLING, "comfy/ldm/modules/attention.py:attention_sage"), ["attention-error"]),
    (zluda_start("Set TRITON_OVERRIDE_ARCH=gfx1200"), ["triton-wrong-target"]),
    (zluda_start("TRITON_OVERRIDE_ARCH already set to: gfx1100"), ["triton-wrong-target"]),
    (zluda_start("Set TRITON_OVERRIDE_ARCH=gfx1201"), ["no-kernels-for-gpu"]),
    (f"My card: RX 9070 XT\nset TRITON_OVERRIDE_ARCH=gfx1200\n{NO_IMAGE}", ["triton-wrong-target"]),
    (ZLUDA + failed_run("CUDA error: CUBLAS_STATUS_NOT_SUPPORTED", *ENCODING), ["zluda-libraries"]),
    (CUDA + failed_run("CUDA error: CUBLAS_STATUS_NOT_SUPPORTED", *ENCODING), []),
    (CUDA + failed_run(NO_IMAGE, *SAMPLING, "sageattention/core.py:sageattn"), ["sage-other-build"]),
    (CUDA + failed_run(NO_IMAGE, *SAMPLING, "flash_attn/flash_attn_interface.py:forward"), ["flash-other-gpu"]),
    (CUDA + failed_run(NO_IMAGE, *SAMPLING, "xformers/ops/fmha/flash.py:apply"), ["xformers-other-build"]),
    (CUDA + failed_run(NO_IMAGE, *ENCODING), ["no-kernels-for-gpu"]),
    (ROCM + crash(*READING), ["crash-loading-weights"]),
    (ROCM + crash(*SAMPLING, "sageattention/core.py:sageattn", other_thread=READING), ["driver-crash"]),
    (ROCM + crash(*SAMPLING, other_thread=READING), ["process-crash"]),
    (CUDA + failed_run(FULL, *ENCODING, BASIC), ["memory-text-encoder-attention"]),
    (error_report("HIP out of memory. Tried to allocate 9 GiB", *ENCODING, BASIC), ["memory-text-encoder-attention"]),
    (CUDA + failed_run(FULL, *ENCODING, *LOADING), ["memory-text-encoder"]),
    (CUDA + failed_run(FULL, *SAMPLING, *LOADING), ["memory-weights"]),
    (CUDA + failed_run(FULL, "nodes.py:decode", "comfy/sd.py:decode"), ["memory-vae"]),
    (CUDA + failed_run(FULL, *SAMPLING, BASIC), ["gpu-memory-full"]),
    # Each run has its own stack.
    (failed_run(FULL, *ENCODING) + failed_run(FULL, *SAMPLING), ["memory-text-encoder", "gpu-memory-full"]),
    (failed_run("a typo", *ENCODING, BASIC) + f"got prompt\n{FULL}\n", ["attention-error", "gpu-memory-full"]),
    (
        "x.c:14: error: include file 'Python.h' not found\nCommand '['tcc.exe', 'cuda_utils.c']' returned 1",
        ["python-headers"],
    ),
]


def named(*blocks):
    return [sighting.fault.id for sighting in sightings(blocks)]


@pytest.mark.parametrize(("log", "faults"), LOGS, ids=["+".join(faults) for _, faults in LOGS])
def test_the_closest_cause_is_named_and_no_other(log, faults):
    assert named(log) == faults
    stamped = "".join(f"[2026-08-03 14:06:29.123] {line}" for line in log.splitlines(keepends=True))
    assert named(stamped) == faults


@pytest.mark.parametrize(
    ("failure", "callers", "fault"),
    [
        (
            "faulthandler._sigsegv() if os.name != 'nt' else faulthandler._read_null()",
            ["load_torch_file"],
            "crash-loading-weights",
        ),
        (
            "raise MemoryError('Allocation on device')",
            ["encode_from_tokens", "attention_basic"],
            "memory-text-encoder-attention",
        ),
    ],
)
def test_stacks_as_this_python_really_prints_them(tmp_path, failure, callers, fault):
    bodies = [*(f"{name}()" for name in callers[1:]), failure]
    functions = "".join(f"def {name}(): {body}\n" for name, body in zip(callers, bodies, strict=True))
    idle_thread = "threading.Thread(target=threading.Event().wait, daemon=True).start()"
    (tmp_path / "main.py").write_text(f"import faulthandler, os, threading\n{functions}{idle_thread}\n{callers[0]}()")
    done = subprocess.run(
        [sys.executable, "-X", "faulthandler", "main.py"], cwd=tmp_path, capture_output=True, text=True
    )
    assert named(done.stderr) == [fault]


def test_every_fault_that_weighs_more_than_a_line_has_a_log():
    weighing = {fault.id for fault in FAULTS if any(sign.under or sign.on for sign in fault.signs)}
    assert weighing <= {fault for _, faults in LOGS for fault in faults}


@settings(derandomize=True, deadline=None, max_examples=80, database=None)
@given(st.sampled_from(LOGS), st.integers(0, 40))
def test_it_does_not_matter_where_a_block_ends(case, cut):
    lines = case[0].splitlines(keepends=True)
    assert named("".join(lines[:cut]), "".join(lines[cut:])) == case[1]


def test_the_header_is_that_of_the_latest_start_however_far_back():
    filler, error = "loaded completely\n" * 10_000, failed_run(BARE_INVALID, *SAMPLING, SDPA)
    assert named(CUDA, filler, ROCM, filler, filler, error) == ["sdpa-kernels-missing"]
    assert named(ROCM, filler, CUDA, filler, filler, error) == ["attention-error"]


@pytest.mark.parametrize(
    ("log", "words"),
    [
        (LOGS[0][0], ["under attention_pytorch", "amd-torch-device-gfx11", "fa2_triton"]),
        (zluda_start("Set TRITON_OVERRIDE_ARCH=gfx1200"), ["RX 9070 XT", 'set "TRITON_OVERRIDE_ARCH=gfx1201"']),
        (crash(*READING), ["under load_torch_file", "loading weights"]),
        ("module 'comfy_kitchen' has no attribute 'int8_attention_is_available'", ["--upgrade comfy-kitchen"]),
        (failed_run(FULL, *ENCODING, BASIC), ["under encode_from_tokens and attention_basic", "(text encoder)"]),
    ],
    ids=["sdpa", "override", "crash", "kitchen", "encoder"],
)
def test_the_finding_gives_its_grounds_and_the_fix(tmp_path, log, words):
    (tmp_path / "log").write_text(log, encoding="utf-16")
    (finding,) = examine_log(tmp_path / "log", RADEON_WINDOWS)
    text = " ".join([finding.title, finding.evidence, finding.fix, *finding.commands])
    assert [word for word in words if word not in text] == []
    assert "uninstall" not in text
