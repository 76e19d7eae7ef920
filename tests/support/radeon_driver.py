"""Calls that go the whole way that they go on a Radeon: replay, the launcher, HIP's interface, the emulator.

Call these through the `compiling` fixture of a module that uses it for nothing else: its process stays a Radeon's.
"""

import functools
import os
import tempfile
from typing import NamedTuple
from unittest import mock

import torch

from attention_pack.attention_backends import status
from attention_pack.attention_backends.dispatch import attend
from attention_pack.attention_backends.guard.guarded_run import GuardedRun
from attention_pack.attention_backends.registry import BACKENDS
from attention_pack.kernels import forward
from attention_pack.kernels.configs import tile_choice
from attention_pack.kernels.launcher import compiler, replay
from attention_pack.kernels.launcher.launch import on_device
from attention_pack.system import gpu
from attention_pack.system.runtimes.runtime import GpuRuntimeError

from .emulator import hip_runtime
from .emulator.hip_runtime import Card
from .small_kernels import OPTIONS, SHAPE, ramp

RDNA4 = Card("gfx1201")  # It has all three kernels.
CARDS = [RDNA4, Card("gfx1030"), Card("gfx1100"), Card("gfx1030", zluda=True)]
PREBUILT = "STAND_IN_LIBRARIES"  # a variable with their paths, where no C compiler is
HOST = torch.device("cpu")


class Made(NamedTuple):
    out: torch.Tensor
    overflow: bool
    launches: list
    prepared: bool  # not replayed as it came
    planned: bool  # not replayed
    compiled: bool  # not loaded already


@functools.cache
def emulated_machine():
    torch.use_deterministic_algorithms(True)  # It fills each new tensor with NaN, or with the largest integer.
    folder = tempfile.TemporaryDirectory()
    libraries = os.environ[PREBUILT].split(os.pathsep) if PREBUILT in os.environ else hip_runtime.build(folder.name)
    runtime = hip_runtime.Runtime(CARDS, libraries)
    runtime.folder = folder  # Triton 3.6 opens the library again for each kernel.
    return runtime


def _spy(owner, name):
    return mock.patch.object(owner, name, autospec=True, side_effect=getattr(owner, name))


def _in_storage_of(tensor, size):
    """A copy with the same strides. Pages that nothing touches cost no memory."""
    storage = torch.UntypedStorage(size)
    return tensor.new_empty(0).set_(storage, 0, tensor.shape, tensor.stride()).copy_(tensor)


def make_calls(kernel, calls, key_storage_bytes=(), card=RDNA4):
    """Call number n runs on stream n, and has its K in a storage of `key_storage_bytes[n]` if that is given."""
    replay._recordings.clear()
    emulated_machine().select(card)
    found, made = gpu.detect(torch.device("cuda")), []
    for number, call in enumerate(calls):
        query, key, value, mask, causal, scale = call[:6]
        tile = tile_choice.ladder(found.family, kernel, query.shape[3])[0]
        with (
            emulated_machine() as runtime,
            _spy(forward, "aligned") as prepare,
            _spy(forward, "_launch_kernels") as plan,
            _spy(compiler, "build") as build,
        ):
            runtime.stream, runtime.launches = number, []
            runtime.admit(query, key, value, mask)
            if key_storage_bytes:
                key = _in_storage_of(key, key_storage_bytes[number])
            flag = torch.zeros(1, dtype=torch.int32)
            scale = query.shape[3] ** -0.5 if scale is None else scale
            out = forward.forward(kernel, query, key, value, mask, causal, scale, tile, found, flag)
        made.append(Made(out, bool(flag), runtime.launches, prepare.called, plan.called, build.called))
    return made


def refused_launch():
    """A good launch, then one that HIP refuses. Returns the message, the error left in HIP, and the good result."""
    with emulated_machine() as runtime:
        runtime.select(RDNA4)
        out = torch.zeros(70, dtype=torch.int64)
        launch = functools.partial(on_device, ramp, (2, 1, 1), (out, None, 70, 2**40, 0.5), {"SHAPE": SHAPE}, OPTIONS)
        launch()
        runtime.machine.device = 1
        try:
            launch()
        except GpuRuntimeError as error:
            return str(error), runtime.machine.last_error, out
    return None


def sample(request, calls, home):
    """One evaluation under the guard per call. Returns the outputs, the run's counts, and what the user was told."""
    os.environ["ATTENTION_PACK_HOME"] = str(home)
    status.forget()
    backend = BACKENDS[request.backend]
    emulated_machine().select(RDNA4)
    if not backend.kernel:
        emulated_machine().serve_tritons_driver()
    run = GuardedRun()

    def on_the_card(*arguments):
        with mock.patch.object(torch.Tensor, "is_cuda", not backend.kernel):  # sageattention insists on it.
            return type(backend).run(backend, *arguments)

    with (
        emulated_machine() as runtime,
        mock.patch.object(gpu, "CPU", gpu.named(RDNA4.arch)),
        mock.patch.multiple(backend, why_unavailable=lambda device: None, run=on_the_card),
    ):
        runtime.admit(*calls)
        outs = [run.evaluate(functools.partial(attend, request, call), HOST) for call in calls]
    return outs, dict(run.calls), run.redone, run.notes
