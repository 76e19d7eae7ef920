"""Puts the emulator under Triton's own AMD driver, in place of the HIP runtime. CPU tensors are the card's memory."""

import ctypes
import subprocess
import traceback
import weakref
from pathlib import Path
from typing import NamedTuple

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from triton import knobs
from triton.backends.amd.driver import HIPDriver, include_dirs
from triton.runtime import driver

from . import machine

LAUNCH_FAILURE = 719  # hipErrorLaunchFailure
# hipModuleLaunchKernel: the function; grid, block and shared bytes; the stream, the arguments and extras
LaunchKernel = ctypes.CFUNCTYPE(
    ctypes.c_int, ctypes.c_void_p, *[ctypes.c_uint] * 7, ctypes.c_void_p, *[ctypes.POINTER(ctypes.c_void_p)] * 2
)


class Launch(NamedTuple):
    name: str
    function: int  # the handle, one per compiled variant
    stream: int


class Card(ctypes.Structure):
    _fields_ = (("arch", ctypes.c_char_p), ("shared_bytes", ctypes.c_int), ("launch", LaunchKernel))


class Runtime(TorchDispatchMode):
    """One per process, for good. Kernels may touch the tensors that were made inside `with`, while those live."""

    def __init__(self, gpu, folder):
        super().__init__()
        self.stream = 0
        self.launches = []
        self._kernels = {}
        self._storages = weakref.WeakSet()
        self._card = Card(gpu.arch.encode(), gpu.shared_memory, LaunchKernel(self._launch))

        library, source = Path(folder, "libamdhip64.so"), Path(__file__).with_suffix(".c")
        headers = [f"-I{path}" for path in include_dirs]
        subprocess.run(["cc", "-shared", "-fPIC", *headers, source, "-o", library], check=True)
        ctypes.pointer(Card.in_dll(ctypes.CDLL(library), "card"))[0] = self._card
        knobs.amd.libhip_path = str(library)
        knobs.runtime.kernel_load_end_hook.add(self._loaded)
        torch.cuda.current_device = lambda: 0
        driver.set_active(HIPDriver())
        driver.active.get_current_stream = lambda device: self.stream

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        result = operation(*arguments, **options or {})
        self.admit(result)
        return result

    def admit(self, *trees):
        """For tensors that were made outside `with`."""
        self._storages.update(leaf.untyped_storage() for leaf in tree_leaves(trees) if isinstance(leaf, torch.Tensor))

    def _loaded(self, module, function, name, files, key):
        self._kernels[function] = name, machine.Program(Path(files[f"{name}.amdgcn"]).read_text())

    def _launch(self, function, *rest):
        *grid, threads, _, _, shared_bytes, stream, arguments, _ = rest
        try:
            name, program = self._kernels[function]
            self.launches.append(Launch(name, function, stream or 0))
            fields = [ctypes.string_at(arguments[n], size) for n, (_, size) in enumerate(program.listing.arguments)]
            regions = [machine.region(storage.data_ptr(), storage.size()) for storage in self._storages]
            machine.dispatch(program, grid, threads // 32, shared_bytes, fields, regions)
        except Exception:  # It cannot pass through C, but Triton raises for the code.
            traceback.print_exc()
            return LAUNCH_FAILURE
        return 0
