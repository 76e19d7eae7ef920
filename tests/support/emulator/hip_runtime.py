"""Puts the emulator in place of the HIP runtime, and makes torch report its cards. CPU tensors are their memory."""

import ctypes
import itertools
import os
import subprocess
import traceback
import weakref
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

import torch
from torch.utils._pytree import tree_leaves

from . import machine

NO_BINARY_FOR_GPU, INVALID_HANDLE, LAUNCH_FAILURE = 209, 400, 719
ZLUDA_STREAMS = 1000  # See hip_runtime.c.
Find = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.POINTER(ctypes.c_void_p), ctypes.c_void_p, ctypes.c_char_p)
# hipModuleLaunchKernel: the function; grid, block and shared bytes; the stream, the arguments and extras
LaunchKernel = ctypes.CFUNCTYPE(
    ctypes.c_int, ctypes.c_void_p, *[ctypes.c_uint] * 7, ctypes.c_void_p, *[ctypes.POINTER(ctypes.c_void_p)] * 2
)


class Card(NamedTuple):
    arch: str
    zluda: bool = False


class Launch(NamedTuple):
    name: str
    function: int  # the handle, one per compiled variant
    stream: int


class Machine(ctypes.Structure):
    _fields_ = (
        ("arches", ctypes.c_char_p * 8),
        ("device", ctypes.c_int),
        ("last_error", ctypes.c_int),
        ("find", Find),
        ("launch", LaunchKernel),
    )


def build(folder):
    """HIP's library and ZLUDA's, for Linux. `.ci/wine` builds them for Windows."""
    from triton.backends.amd.driver import include_dirs

    command = ["cc", "-shared", "-fPIC", *(f"-I{path}" for path in include_dirs), Path(__file__).with_suffix(".c")]
    libraries = Path(folder, "libamdhip64.so"), Path(folder, "libcuda-zluda.so")
    subprocess.run([*command, "-o", libraries[0]], check=True)
    subprocess.run([*command, "-DZLUDA", "-o", libraries[1]], check=True)
    return libraries


class Runtime(torch.overrides.TorchFunctionMode):
    """One per process, for good. Kernels may touch the tensors that were made inside `with`, while those live."""

    def __init__(self, cards, libraries):
        super().__init__()
        self.cards, self.libraries = cards, libraries
        self.stream = 0
        self.launches = []
        self.counts = None  # what the last launch issued, and its traffic
        self.code_objects = []  # paths of those that Triton did not make, each with its listing beside it
        self._device = 0
        self._kernels = {}
        self._handles = itertools.count(1)
        self._storages = weakref.WeakSet()
        self._callbacks = Find(self._find), LaunchKernel(self._launch)

        hip, _ = (ctypes.CDLL(str(library)) for library in libraries)
        self.machine = Machine.in_dll(hip, "machine")
        self._arches = [card.arch.encode() for card in cards]
        self.machine.arches[: len(cards)] = self._arches
        self.machine.find, self.machine.launch = self._callbacks
        torch.version.hip = "7.2.0"
        torch.cuda.current_device = lambda: self._device
        torch.cuda.get_device_properties = self._properties
        torch.Tensor.get_device = lambda tensor: self._device
        torch._C._cuda_getCurrentRawStream = self._torch_stream

    def select(self, card):
        self._device = self.cards.index(card)
        if not card.zluda:  # There torch's choice reaches HIP only with its next call.
            self.machine.device = self._device

    def serve_tritons_driver(self):
        """For kernels that are started as `kernel[grid](...)`. This needs a C compiler."""
        from triton import knobs
        from triton.backends.amd.driver import HIPDriver
        from triton.runtime import driver

        knobs.amd.libhip_path = str(self.libraries[0])
        driver.set_active(HIPDriver())
        driver.active.get_current_stream = self._torch_stream

    def __torch_function__(self, operation, types, arguments=(), options=None):
        result = operation(*arguments, **options or {})
        self.admit(result)
        return result

    def admit(self, *trees):
        """For tensors that were made outside `with`."""
        self._storages.update(leaf.untyped_storage() for leaf in tree_leaves(trees) if isinstance(leaf, torch.Tensor))

    def _properties(self, index):
        arch, zluda = self.cards[index]
        name = "AMD Radeon Graphics" + " [ZLUDA]" * zluda
        return SimpleNamespace(name=name, gcnArchName=name if zluda else arch, multi_processor_count=32)

    def _torch_stream(self, index):
        return self.stream + ZLUDA_STREAMS * bool(self.stream and self.cards[index].zluda)

    def _find(self, function, image, name):
        """The emulator reads assembly, so this finds the listing that the image was assembled from."""
        for path, suffix in self._candidates(name.decode()):
            known = path.read_bytes()
            # The header tells the image's size, so nothing is read past its end.
            if all(ctypes.string_at(image, size) == known[:size] for size in (64, len(known))):
                listing = path.with_suffix(suffix).read_text()
                if f"-{self.cards[self.machine.device].arch}" not in listing or f"\n{name.decode()}:" not in listing:
                    break
                function[0] = next(self._handles)
                self._kernels[function[0]] = name.decode(), machine.Program(listing), self.machine.device
                return 0
        return NO_BINARY_FOR_GPU

    def _candidates(self, name):
        if name.startswith("_Z"):  # a C++ name
            return [(Path(path), ".s") for path in self.code_objects]
        cache = Path(os.environ.get("TRITON_CACHE_DIR") or Path.home() / ".triton" / "cache")
        return [(path, ".amdgcn") for path in cache.glob(f"*/{name}.hsaco")]

    def _launch(self, function, *rest):
        *grid, threads, _, _, shared_bytes, stream, arguments, _ = rest
        try:
            name, program, device = self._kernels[function]
            if not device == self.machine.device == self._device:
                return INVALID_HANDLE
            self.launches.append(Launch(name, function, stream or 0))
            fields = [ctypes.string_at(arguments[n], size) for n, (_, size) in enumerate(program.listing.arguments)]
            regions = [machine.region(storage.data_ptr(), storage.size()) for storage in self._storages]
            self.counts = machine.dispatch(program, grid, threads // 32, shared_bytes, fields, regions)
        except Exception:  # It cannot pass through C, but the launcher raises for the code.
            traceback.print_exc()
            return LAUNCH_FAILURE
        return 0
