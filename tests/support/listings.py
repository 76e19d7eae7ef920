"""What the compilers make of the attention kernel. Runs in a child, through the `compiling` fixture."""

import subprocess
import tempfile
from pathlib import Path

import torch
from triton import knobs

from attention_pack.kernels.configs.tile_choice import ladder
from attention_pack.kernels.forward import forward
from attention_pack.kernels.launcher.compiler import Compiler
from attention_pack.system.gpu import named
from attention_pack.tools.harness.inputs import call_for
from attention_pack.tools.harness.shapes import parse_shapes


def listing(arch, kernel, shape, stage, teams=False, **settings):
    """Of one kernel's first tile with these settings, for one of the benchmark's shapes. `stage` is a key of `asm`."""
    gpu, (workload,) = named(arch), parse_shapes([shape])
    call, compiler = call_for(workload, torch.device("meta")), Compiler(gpu)
    tiles = ladder(gpu.family, kernel, workload.head_size, workload.keys)
    tile = next(each for each in tiles if vars(each).items() >= {**settings, "teams": teams}.items())
    forward(kernel, *call.tensors, call.mask, False, 1.0, tile, gpu, launch=compiler)
    assert compiler.kernels[-1].name == ("attend_hopper" if teams else "attend")
    return disassembled(compiler.kernels[-1].asm["cubin"]) if stage == "sass" else compiler.kernels[-1].asm[stage]


def disassembled(cubin):
    """Triton 3.6's own listing stops after 64 KiB of code."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "kernel.cubin"
        path.write_bytes(cubin)
        return subprocess.check_output(
            [knobs.nvidia.cuobjdump.path, "-sass", path], text=True, stderr=subprocess.DEVNULL
        )
