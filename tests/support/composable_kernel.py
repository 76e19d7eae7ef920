"""Builds Composable Kernel's real kernels with the real command, and runs them on an emulated Radeon.

Call all but `toolchain` and `build` through the `compiling` fixture, as those of `radeon_driver`.
"""

import contextlib
import dataclasses
import functools
import json
import os
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import torch

import attention_pack
from attention_pack.attention_backends import registry, status
from attention_pack.attention_backends.auto import race
from attention_pack.attention_backends.function import unguarded
from attention_pack.kernels.composable import code_objects, forward
from attention_pack.system import gpu
from attention_pack.tools.doctor import backend_check
from attention_pack.tools.flash_build.kernels import check
from attention_pack.tools.harness import machine, stage
from attention_pack.tools.harness.workload import Workload
from sandbox.locations import ROOT

from .calls import normal_call
from .radeon import cost_of_more_keys
from .radeon_driver import RDNA4, emulated_machine

UNPACKED = ROOT / ".venv" / "composable-kernel"


class Built(NamedTuple):
    home: Path
    result: dict
    progress: str


@functools.cache
def toolchain():
    """The folders of a ROCm SDK and of the source."""
    subprocess.run(["bash", ROOT / ".ci" / "composable-kernel"], check=True)
    return UNPACKED / "rocm", UNPACKED / "source"


def build(folder, variants):
    sdk, source = toolchain()
    home = folder / "state"
    command = [sys.executable, ROOT, "build-ck", "--kernels", "--json", "--arch", RDNA4.arch, "--jobs", "1"]
    command += ["--only", variants, "--source", source, "--folder", folder / "Zoë's build"]
    environment = {**os.environ, "ROCM_HOME": str(sdk), "ATTENTION_PACK_HOME": str(home)}
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return Built(home, json.loads(done.stdout), done.stderr)


@contextlib.contextmanager
def radeon_with(built, *tensors):
    """The CPU is then the card, and the state folder the build's."""
    os.environ["ATTENTION_PACK_HOME"] = str(built.home)
    with emulated_machine() as runtime, mock.patch.object(gpu, "CPU", gpu.named(RDNA4.arch)):
        status.forget()
        runtime.select(RDNA4)
        runtime.code_objects, runtime.launches, runtime.stream = built.result["kernels"], [], 0
        runtime.admit(*tensors)
        yield runtime


def attention(built, query, key, value, stream=0, **options):
    """The public function's result, and the launches."""
    inputs = [tensor.clone() for tensor in (query, key, value)]
    with radeon_with(built, query, key, value) as runtime:
        runtime.stream = stream
        result = attention_pack.attention(query, key, value, backend="flash_ck", strict=True, **options)
    torch.testing.assert_close([query, key, value], inputs, rtol=0, atol=0)
    return result, runtime.launches


def attention_far_apart(built, call, axis):
    """On views whose batches, heads or rows span over 2^31 elements. Untouched pages cost no memory."""
    views = []
    with radeon_with(built):
        torch.use_deterministic_algorithms(False)
        for tensor in call.tensors:
            strides = list(tensor.stride())
            strides[axis] = (2**31 // (tensor.shape[axis] - 1) // 8 + 1) * 8
            views.append(torch.empty_strided(tensor.shape, strides, dtype=tensor.dtype).copy_(tensor))
        torch.use_deterministic_algorithms(True)
    return attention(built, *views)


def attention_within_limits(built, call, most_groups, most_pairs):
    """With a grid and a watchdog so small that this call meets their limits."""
    with radeon_with(built, call) as runtime, mock.patch.object(forward, "MOST_GROUPS", most_groups):
        plan = unguarded.prepare("flash_ck", call)
        plan.max_pairs = most_pairs
        return plan.launch(call), runtime.launches


def attention_past_the_cache(built, call):
    """The output, the log-sum-exp, and each launch's groups by axis."""
    grids, start = [], forward._Function.start
    axes = code_objects._store(built.home / code_objects.FILE_NAME).entries()[RDNA4.arch].kernels[0].grid

    def noting(function, grid, *rest):
        grids.append(dict(zip(axes, grid, strict=True)))
        start(function, grid, *rest)

    with mock.patch.object(forward, "CACHE_BYTES", 0), mock.patch.object(forward._Function, "start", noting):
        return *attention(built, *call.tensors, enable_gqa=True, return_lse=True)[0], grids


def attention_with_a_fault(built, call):
    """The kernel gets a wrong scale. Returns the output of a call that may fall back, and what is set aside."""
    argument = code_objects.CodeObject.argument
    with (
        radeon_with(built._replace(home=built.home.with_name("faulty state")), call),
        mock.patch.object(code_objects, "store", return_value=code_objects._store(built.home / code_objects.FILE_NAME)),
        mock.patch.object(code_objects.CodeObject, "argument", lambda own, values: argument(own, (*values[:-1], 1))),
    ):
        return attention_pack.attention(*call.tensors, backend="flash_ck"), status.set_aside(call.query.device)


def race_against_sdpa(built, call):
    """Whether it is among auto's contenders on a GPU, and a real race's ranking."""
    with radeon_with(built, call):
        backend = registry.BACKENDS["flash_ck"]
        contends = backend in registry.contenders(torch.device("cuda", 0), quantized=False)
        return contends, race.ranking([backend, registry.BACKENDS["sdpa"]], call)


def benchmarks_trial(built):
    """The backends that it would leave out, and its trial of this one."""
    workload = dataclasses.asdict(Workload("small", 1, 1, 40, 50, 64, "bf16"))
    with radeon_with(built):
        return machine.unavailable(torch.device("cpu")), stage.examine(workload, "flash_ck", None, crashed=[])


def doctors_proof(built):
    with radeon_with(built), mock.patch.dict(backend_check.LENGTHS, cpu=(64, 64)):
        return backend_check.prove("flash_ck")


def builds_own_check(built, variant, swapped=()):
    """What the build does on a card. The places of two `swapped` members change."""
    with radeon_with(built):
        entry = code_objects.to_json(code_objects.store().entries()[RDNA4.arch].by_variant[variant])
        for fields in entry:
            offsets = fields["offsets"]
            offsets.update(zip(swapped, [offsets[name] for name in reversed(swapped)], strict=True))
        return check.compare_with_reference(entry, "cpu")


def loop_cost(built, dtype, head_size):
    """As `radeon.loop_cost`, of the kernel for whole tiles."""

    def counts(keys):
        call = normal_call(shape=(1, 1, 64, head_size), keys=keys, dtype=dtype)
        with radeon_with(built, call) as runtime:
            unguarded.prepare("flash_ck", call).launch(call)
        issued, traffic = runtime.counts
        return issued + traffic

    return cost_of_more_keys(counts, 64, 128, 256)
