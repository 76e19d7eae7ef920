"""Reads what a compiled kernel needs of the GPU, and judges that against the target."""

from __future__ import annotations

import re
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...system.gpu import KIB, RADEON_FAMILIES, Gpu

SIMDS = 4  # that share one pool of shared memory, on every GPU here
MOST_THREADS = 1024
TENSOR_MEMORY_COLUMNS = 512
NVIDIA_REGISTERS_PER_LANE = 512
NVIDIA_MOST_WARPS = {"sm75": 32, "sm80": 64, "sm90": 64, "sm100": 64, "sm103": 64}  # 48 on the others

_WMMA = {"i8": r"v_wmma_.*_iu8", "f16": r"v_wmma_.*_f16", "bf16": r"v_wmma_.*_bf16", "f8E4M3FN": r"v_wmma_.*_fp8"}
# Family -> a product's operand type -> the instruction that it must get.
PRODUCT_INSTRUCTIONS = {
    "rdna2": {"i8": r"v_dot4c?_i32_i8", "f16": r"v_dot2c?_f32_f16"},
    "rdna3": _WMMA,
    "rdna3_5": _WMMA,
    "rdna4": _WMMA,
}
_AMD_MATRIX = re.compile(r"^\s+(v_(?:wmma|mfma|dot)\w+?)(?:_e32|_e64)?\s", re.MULTILINE)
_NVIDIA_MATRIX = re.compile(r"\b(wgmma|mma|tcgen05\.mma)(?:\.mma_async\.sync|\.sync|\.cta_group::\d)([\w.:]+)")
_NVIDIA_OPERAND = re.compile(r"(?:\.|::)(s8|i8|e4m3|f8f6f4|bf16|f16)\b")
_PRODUCT = re.compile(r"tt\.dot .* : tensor<(?:\d+x)+(\w+), .* -> tensor<\w+, #([a-z]+)")


@dataclass(frozen=True)
class Resources:
    name: str
    digest: str  # Triton's cache key, which a real launch of the same kind shares
    shared_memory: int  # bytes
    registers: int | None  # per thread; None where Triton came without the tool that reads them
    spills: int | None  # registers kept in memory
    occupancy: float | None  # waves or warps that one SIMD can hold
    matrix_instructions: list[str]
    faults: list[str]


def inspect(kernel: Any, gpu: Gpu) -> Resources:
    """`kernel` is one of Triton's CompiledKernel objects."""
    registers, spills, waves, instructions = (_read_amd if gpu.vendor == "amd" else _read_nvidia)(kernel, gpu)
    shared, warps = kernel.metadata.shared, kernel.metadata.num_warps
    occupancy = None
    if waves is not None:
        programs = min(waves * SIMDS // warps, _shared_pool(gpu) // _shared_cost(shared, gpu))
        occupancy = programs * warps / SIMDS

    faults = _product_faults(kernel.asm["ttgir"], instructions, gpu)
    if shared > gpu.shared_memory:
        faults.append(f"needs {shared / KIB:g} KiB of shared memory, and the limit is {gpu.shared_memory / KIB:g}")
    if (threads := warps * kernel.metadata.target.warp_size) > MOST_THREADS:
        faults.append(f"needs {threads} threads, and the limit is {MOST_THREADS}")
    if (columns := getattr(kernel.metadata, "tmem_size", 0) or 0) > TENSOR_MEMORY_COLUMNS:
        faults.append(f"needs {columns} columns of tensor memory, and the limit is {TENSOR_MEMORY_COLUMNS}")
    return Resources(kernel.name, kernel.hash, shared, registers, spills, occupancy, sorted(instructions), faults)


def _shared_pool(gpu: Gpu) -> int:
    if gpu.vendor == "nvidia":
        return gpu.shared_memory + KIB
    return gpu.shared_memory * (1 if gpu.arch.startswith("gfx9") else 2)  # RDNA pairs its compute units.


def _shared_cost(shared: int, gpu: Gpu) -> int:
    return shared + KIB if gpu.vendor == "nvidia" else max(shared, 1)  # NVIDIA's driver keeps 1 KiB per program.


def _read_amd(kernel: Any, gpu: Gpu) -> tuple[int | None, int | None, int | None, set[str]]:
    assembly = kernel.asm["amdgcn"]
    registers, spills, waves = (
        _number(rf"{label}:\s*(\d+)", assembly) for label in (r"\.vgpr_count", r"\.vgpr_spill_count", "; Occupancy")
    )
    return registers, spills, waves, set(_AMD_MATRIX.findall(assembly))


def _read_nvidia(kernel: Any, gpu: Gpu) -> tuple[int | None, int | None, int | None, set[str]]:
    instructions = {
        ".".join([name, *_NVIDIA_OPERAND.findall(suffixes)[-1:]])
        for name, suffixes in _NVIDIA_MATRIX.findall(kernel.asm["ptx"])
    }
    usage = _resource_usage(kernel.asm["cubin"])
    if usage is None:
        return None, None, None, instructions
    registers = _number(r"REG:(\d+)", usage)
    allocated = registers + -registers % 8
    warps = min(NVIDIA_REGISTERS_PER_LANE // allocated, NVIDIA_MOST_WARPS.get(gpu.arch, 48) // SIMDS)
    return registers, _number(r"STACK:(\d+)", usage) // 4, warps, instructions


def _resource_usage(cubin: bytes) -> str | None:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "kernel.cubin"
        path.write_bytes(cubin)
        try:
            from triton import knobs

            command = [knobs.nvidia.cuobjdump.path, "--dump-resource-usage", str(path)]
            return subprocess.run(command, capture_output=True, text=True, check=True).stdout
        except (ImportError, RuntimeError, OSError, subprocess.CalledProcessError):
            return None


def _number(pattern: str, text: str) -> int:
    match = re.search(pattern, text)
    if match is None:
        raise ValueError(f"the compiler's output has nothing like {pattern!r}")
    return int(match[1])


def _product_faults(ttgir: str, instructions: set[str], gpu: Gpu) -> list[str]:
    """A Radeon that multiplies with plain instructions is right but several times slower, so nobody would notice."""
    if gpu.family not in RADEON_FAMILIES:
        return []
    faults = []
    for operand, layout in sorted(set(_PRODUCT.findall(ttgir))):
        wanted = PRODUCT_INSTRUCTIONS[gpu.family].get(operand)
        present = wanted is not None and any(re.match(wanted, name) for name in instructions)
        # Both products may have one type, so the instruction's presence speaks for only one of them.
        if not present or (gpu.family != "rdna2" and layout != "mma"):
            faults.append(
                f"multiplies {operand} without {'packed dot' if gpu.family == 'rdna2' else 'WMMA'} instructions"
            )
    return faults
