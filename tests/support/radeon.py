"""Runs the real launchers on an emulated Radeon, and counts what their inner loops issue.

Call these through the `compiling` fixture: the tests' own process interprets Triton, and so cannot compile.
"""

import re
from collections import Counter
from dataclasses import dataclass, field
from unittest import mock

import torch

from attention_pack.kernels.configs.tile_choice import pinned_32x16
from attention_pack.kernels.forward import forward
from attention_pack.kernels.launcher.compiler import Compiler
from attention_pack.kernels.sparse import forward as sparse
from attention_pack.system.gpu import named

from .emulator import machine
from .emulator.matrix import MULTIPLY_ADDS

PAIRS = 256  # Counts are per 16 × 16 query-key pairs.


@dataclass
class Launch:
    name: str
    issued: Counter
    traffic: Counter


@dataclass
class Radeon:
    """A `launch` for `forward`. A `fault`, (kernel, pattern, replacement), rewrites that kernel's assembly."""

    arch: str
    fault: tuple[str, str, str] | None = None
    launches: list[Launch] = field(default_factory=list)

    def __call__(self, function, grid, arguments, constants, options):
        kernel = Compiler(named(self.arch))(function, grid, arguments, constants, options)
        text = kernel.asm["amdgcn"]
        if self.fault and self.fault[0] == kernel.name:
            text, planted = re.subn(*self.fault[1:], text)
            assert planted, f"{kernel.name} has nothing like {self.fault[1]}"
        self.launches.append(Launch(kernel.name, *machine.run(kernel, grid, arguments, text)))


@dataclass
class Result:
    out: torch.Tensor
    overflow: bool
    launches: list[Launch]


def tolerance(kernel, dtype):
    """The most relative error that a kernel may have on normal inputs."""
    return {"fa2": 6e-4 if dtype == torch.float16 else 4e-3, "sage_fp8": 0.045, "sage_int8": 0.025}.get(kernel, 0.015)


def attention(arch, kernel, tile, q, k, v, mask=None, causal=False, fault=None):
    torch.use_deterministic_algorithms(True)  # It fills each new tensor with NaN, or with the largest integer.
    radeon, overflow = Radeon(arch, fault), torch.zeros(1, dtype=torch.int32)
    inputs = [tensor.clone() for tensor in (q, k, v)]
    out = forward(kernel, q, k, v, mask, causal, q.shape[3] ** -0.5, tile, named(arch), overflow, radeon)
    torch.testing.assert_close([q, k, v], inputs, rtol=0, atol=0, equal_nan=True)
    return Result(out, bool(overflow), radeon.launches)


def sparse_attention(arch, tile, q, k, v, pattern=None, **settings):
    torch.use_deterministic_algorithms(True)
    radeon = Radeon(arch)
    settings = sparse.Settings(**settings)
    return sparse.forward(
        q, k, v, None, q.shape[3] ** -0.5, settings, tile, named(arch), None, pattern, radeon
    ), radeon.launches


def wide_attention(arch, tile, q, k, v):
    """In rectangles so small that a few hundred keys carry their sums from one launch to the next."""
    with mock.patch("attention_pack.kernels.wide.forward.LONGEST_SIDE", 256):
        return attention(arch, "fa2", tile, q, k, v)


def wide_loop_cost(arch, tile):
    """What two more spans of keys cost both kernels at head size 512, as (matrix, other) instructions."""
    x = torch.randn(1, 1, 384, 512, generator=torch.Generator().manual_seed(0)).half()
    fewer, more = (
        sum((each.issued for each in attention(arch, "fa2", tile, x[:, :, : tile.block_m], k, k).launches), Counter())
        for k in (x[:, :, :128], x)
    )
    extra = more - fewer
    matrix = sum(count for opcode, count in extra.items() if opcode[:6] in MULTIPLY_ADDS)
    return [count * PAIRS / (tile.block_m * 256) for count in (matrix, extra.total() - matrix)]


def attention_on_far_rows(arch, kernel, tile, q, k, v):
    """The same, on views of one fused tensor that spans over 2^31 elements. Its untouched pages cost no memory."""
    torch.use_deterministic_algorithms(False)
    rows, size = k.shape[2:]
    fused = k.new_empty(1, 1, rows, 2**31 // (rows - 16) // 8 * 8)
    views = [fused[:, :, : t.shape[2], n * size : (n + 1) * size].copy_(t) for n, t in enumerate((q, k, v))]
    return attention(arch, kernel, tile, *views)


def sageattention(arch, q, k, v, block_m=32, block_n=16):
    """sageattention 1.0.6's own attention kernel, with the settings of the 32×16 patch unless told otherwise."""
    from sageattention.attn_qk_int8_per_block import _attn_fwd

    def quantized(tensor, rows, factor):
        blocks = (tensor.float() * factor).unflatten(2, (-1, rows))
        scales = blocks.abs().amax((3, 4), keepdim=True) / 127
        return (blocks / scales).round().to(torch.int8).flatten(2, 3), scales

    batches, heads, query_count, size = q.shape
    (q8, q_scales), (k8, k_scales) = quantized(q, block_m, size**-0.5 * 1.44269504), quantized(k, block_n, 1)
    v, out, radeon = v.half(), torch.empty_like(q), Radeon(arch)
    strides = [stride for tensor in (q8, k8, v, out) for stride in tensor.stride()[:3]]
    tile = pinned_32x16(named(arch), size)[0]
    radeon(
        _attn_fwd,
        (query_count // block_m, heads, batches),
        (q8, k8, v, q_scales, k_scales, out, *strides, query_count, k.shape[2], heads, 1),
        {"HEAD_DIM": size, "BLOCK_M": block_m, "BLOCK_N": block_n, "STAGE": 1},
        {"num_warps": tile.warps, "num_stages": tile.stages, "waves_per_eu": tile.waves_per_eu},
    )
    return Result(out, not out.isfinite().all(), radeon.launches)


@dataclass
class LoopCost:
    """Per 256 query-key pairs. Waits and hints count as instructions, and a dual issue counts once."""

    matrix: float
    other: float
    multiply_adds: float
    global_bytes: float
    shared_bytes: float
    scratch_bytes: float
    bank_cycles: float

    @property
    def instructions(self):
        return self.matrix + self.other


def loop_cost(arch, kernel, tile, head_size, dtype, sharp=False, bias=None):
    """What more keys cost: the difference of two runs, which leaves out all before and after the loop.

    `sharp` scores span too much for a fixed anchor in fp16, so they take the loop with the running maximum.
    `bias` is what an additive mask adds to every key.
    """
    generator = torch.Generator().manual_seed(0)
    queries = tile.block_m
    fewer = max(4 * tile.block_n, queries + tile.block_n)  # With fewer keys the probe would be shorter too.
    more = fewer + 2 * tile.block_n
    q, k, v = (torch.randn(1, 1, count, head_size, generator=generator).to(dtype) for count in (queries, more, more))

    def counts(keys):
        inputs = q * (8 if sharp else 1), k[:, :, :keys], v[:, :, :keys]
        if bias is not None:
            inputs += (torch.full((1, 1, 1, keys), bias, dtype=dtype),)
        result = sageattention(arch, *inputs) if kernel == "sageattention" else attention(arch, kernel, tile, *inputs)
        return result.launches[-1].issued + result.launches[-1].traffic

    return cost_of_more_keys(counts, queries, fewer, more)


def cost_of_more_keys(counts, queries, fewer, more):
    """`counts(keys)` runs the kernel, and gives what it issued and moved."""
    extra = counts(more)
    extra.subtract(counts(fewer))
    rates = Counter({name: count * PAIRS / (queries * (more - fewer)) for name, count in extra.items()})
    traffic = [rates.pop(name, 0) for name in ("global bytes", "shared bytes", "scratch bytes", "bank cycles")]
    matrix = {opcode: rate for opcode, rate in rates.items() if opcode[:6] in MULTIPLY_ADDS}
    multiply_adds = sum(rate * MULTIPLY_ADDS[opcode[:6]] for opcode, rate in matrix.items())
    return LoopCost(sum(matrix.values()), rates.total() - sum(matrix.values()), multiply_adds, *traffic)
