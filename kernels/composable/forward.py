"""Starts one of Composable Kernel's code objects on a call's tensors."""

from __future__ import annotations

import ctypes
import functools
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ...system.gpu import detect
from ...system.runtimes.opening import open_runtime
from . import HEAD_SIZES
from .code_objects import CodeObject

INDEX_LIMIT = 2**31  # Its strides have 32 bits, and so has a byte's offset within a head.
MOST_GROUPS = 65_535  # along a grid's second and third axes
MOST_TOKENS = 4_000_000  # That many tiles hold them, and a head's bytes stay below the limit.
SPARE_ROWS = 256  # A ragged tile works out the offsets of rows past the end.
ALIGNMENT = 8  # elements to a load
CACHE_BYTES = 8 << 20  # an RX 9070's L2. Past it, the keys and values of all heads would push each other out.


def padded_size(query: Tensor, value: Tensor) -> int:
    """The head size of the kernels that take them."""
    size = max(query.shape[3], value.shape[3])
    return next(built for built in HEAD_SIZES if size <= built)


def forward(
    kernels: Sequence[CodeObject], query: Tensor, key: Tensor, value: Tensor, scale: float
) -> tuple[Tensor, Tensor]:
    """The output and the log-sum-exp, by the first kernel that takes these lengths, on torch's current device."""
    batches, heads, queries, _ = query.shape
    _, key_heads, keys, value_size = value.shape
    kernel = next(kernel for kernel in kernels if kernel.takes(queries, keys))
    size = kernel.head_size
    out = query.new_empty(batches, queries, heads, size).transpose(1, 2)  # ComfyUI then joins the heads with no copy.
    if not _is_addressable(out):
        out = out.transpose(1, 2).view(out.shape)  # the same memory, head after head
    lse = query.new_empty(batches, heads, queries, dtype=torch.float32)
    tensors = (_readable(query, size), _readable(key, size), _readable(value, size), out, lse)

    function = _loaded(torch.cuda.current_device(), kernel.name, kernel.image)
    if function.is_rdna and 2 * key_heads * keys * size * key.element_size() > CACHE_BYTES:
        # Its grid goes through all heads before the next tile. Passed as batches, key heads come one at a time.
        for batch in range(batches):
            _launch(function, kernel, [tensor[batch].unflatten(0, (key_heads, -1)) for tensor in tensors], scale)
    else:
        _launch(function, kernel, tensors, scale)
    return out if value_size == size else out[..., :value_size], lse


def _launch(function: _Function, kernel: CodeObject, tensors: Sequence[Tensor], scale: float) -> None:
    """On query, key, value, output and log-sum-exp."""
    batches, heads, queries, size = tensors[0].shape
    _, key_heads, keys, _ = tensors[1].shape
    # Batches that lie too far apart get a launch each, which has no use for that stride.
    step = MOST_GROUPS if all(tensor.stride(0) < INDEX_LIMIT for tensor in tensors) else 1
    strides = [stride % INDEX_LIMIT for tensor in tensors for stride in tensor.stride()[:-1]]
    # It takes exp2 of the scores, and so its scale in those units.
    sizes = (queries, keys, size, size, heads, heads // key_heads, scale * math.log2(math.e))
    for first in range(0, batches, step):
        addresses = [tensor.data_ptr() + first * tensor.stride(0) * tensor.element_size() for tensor in tensors]
        groups = {"batches": min(step, batches - first), "heads": heads, "tiles": -(-queries // kernel.block_m)}
        grid = [groups[axis] for axis in kernel.grid]
        function.start(grid, kernel.threads, kernel.argument((*addresses, *strides, *sizes)))


def _is_addressable(tensor: Tensor) -> bool:
    span = (tensor.shape[2] + SPARE_ROWS) * tensor.stride(2) * tensor.element_size()
    return max(span, tensor.stride(1)) < INDEX_LIMIT


def _readable(tensor: Tensor, size: int) -> Tensor:
    """The tensor, or a copy in whole, aligned heads. A kernel that pads heads by itself loads them more slowly."""
    batch, head, row, channel = tensor.stride()
    is_aligned = channel == 1 and (batch | head | row) % ALIGNMENT == 0 and tensor.data_ptr() % 16 == 0
    if is_aligned and tensor.shape[3] == size and _is_addressable(tensor):
        return tensor
    copy = tensor.new_zeros(*tensor.shape[:3], size)
    copy[..., : tensor.shape[3]] = tensor
    return copy


class _Function:
    """Loaded for as long as the process lives: a captured graph may hold it."""

    def __init__(self, index: int, name: str, image: bytes) -> None:
        gpu = detect(torch.device("cuda", index))
        self.is_rdna = gpu.family.startswith("rdna")
        self._runtime = open_runtime(index, gpu.vendor, gpu.zluda)
        self._handle, _ = self._runtime.load(image, name, 0)

    def start(self, grid: Sequence[int], threads: int, argument: bytes) -> None:
        runtime = self._runtime
        stream = runtime.stream(torch._C._cuda_getCurrentRawStream(runtime.index))
        block = (threads, 1, 1, 0)  # Its shared memory is compiled in, so the launch asks for none.
        if status := runtime.launch(self._handle, *grid, *block, stream, (ctypes.c_char_p * 1)(argument), None):
            raise runtime.error(status, "the launch of Composable Kernel's attention")


_loaded = functools.cache(_Function)  # Its keys keep the images alive.
