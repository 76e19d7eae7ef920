"""What `as_geforce.py` changes in the pack, under whatever name it is imported."""

from __future__ import annotations

import dataclasses
import hashlib
import importlib.machinery
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

TARGET = os.environ["AS_GEFORCE"]
GEFORCE_POOL, HOPPER_POOL, RESERVED = 100 * 1024, 228 * 1024, 1024  # shared memory per multiprocessor, and per program


def for_hopper(ptx: str) -> str:
    """An RTX 50's instructions on two or three floats at once become two each, which give the same numbers."""

    def unpaired(found: re.Match[str]) -> str:
        target, *sources = found[2].split(", ")
        lines = [".reg .f32 low<4>, high<4>;"]
        lines += [f"mov.b64 {{low{place}, high{place}}}, {source};" for place, source in enumerate(sources, 1)]
        for half in ("low", "high"):
            lines.append(f"{found[1]}.f32 {', '.join(f'{half}{place}' for place in range(len(sources) + 1))};")
        return f"{{ {' '.join(lines)} mov.b64 {target}, {{low0, high0}}; }}"

    ptx = re.sub(r"\b((?:add|sub|mul|fma)[.\w]*)\.f32x2\s+([^;]+);", unpaired, ptx)
    of_three = r"\b((?:max|min)[.\w]*\.f32)\s+([^,;]+), ([^,;]+), ([^,;]+), ([^,;]+);"
    ptx = re.sub(of_three, r"{ .reg .f32 of_two; \1 of_two, \3, \4; \1 \2, of_two, \5; }", ptx)
    return re.sub(r"\.target sm_120\w?", ".target sm_90a", ptx)


def assembled(ptx: str) -> bytes:
    """For Hopper, by the ptxas that Triton would use for the GeForce."""
    from triton import knobs

    folder = Path(knobs.cache.dir, "as_geforce")
    folder.mkdir(parents=True, exist_ok=True)
    cubin = folder / f"{hashlib.sha256(ptx.encode()).hexdigest()}.cubin"
    if not cubin.exists():
        ptxas = knobs.nvidia.ptxas_blackwell if TARGET == "sm120" else knobs.nvidia.ptxas
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            Path(scratch, "k.ptx").write_text(for_hopper(ptx), encoding="utf-8")
            subprocess.run([ptxas.path, "-arch=sm_90a", "k.ptx", "-o", "k.cubin"], cwd=scratch, check=True)
            Path(scratch, "k.cubin").replace(cubin)
    return cubin.read_bytes()


def disguise_gpu(gpu: Any) -> None:
    real = gpu.from_properties

    def from_properties(*arguments: Any) -> Any:
        found = real(*arguments)
        if not found.name.startswith("NVIDIA H") or "torch" not in type(arguments[0]).__module__:
            return found
        name = f"{found.name} as a GeForce {TARGET}"
        return dataclasses.replace(gpu.named(TARGET), name=name, compute_units=found.compute_units)

    gpu.from_properties = from_properties


def reassemble_kernels(device: Any) -> None:
    real = device.Function.__init__

    def load(function: Any, binary: Any, *arguments: Any) -> None:
        if "ptx" in binary.asm and f"sm{binary.metadata.target.arch}" == TARGET:
            # A program asks for enough shared memory that no more of them run at once than on the GeForce.
            at_once = GEFORCE_POOL // (binary.metadata.shared + RESERVED)
            if at_once <= 4:
                binary.metadata.shared = HOPPER_POOL // (at_once + 1)
            binary = dataclasses.replace(binary, asm={**binary.asm, "cubin": assembled(binary.asm["ptx"])})
        real(function, binary, *arguments)

    device.Function.__init__ = load


class Changes:
    """Finds modules as Python would, and changes two of them once they have run."""

    @staticmethod
    def find_spec(name: str, path: Any = None, target: Any = None) -> Any:
        changes = {".system.gpu": disguise_gpu, ".kernels.launcher.device": reassemble_kernels}
        change = next((change for ending, change in changes.items() if name.endswith(ending)), None)
        spec: Any = change and importlib.machinery.PathFinder.find_spec(name, path)
        if change and spec:
            run = spec.loader.exec_module
            spec.loader.exec_module = lambda module: (run(module), change(module))
        return spec


sys.meta_path.insert(0, Changes)
