"""The compiled kernels in the state folder, each with what its compiler said of how to start it."""

from __future__ import annotations

import base64
import dataclasses
import functools
import hashlib
import operator
import struct
import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...system import state

FILE_NAME = "composable-kernel.json"  # beside the GPUs' folders, which an update of torch or Triton leaves behind
GRID_AXES = ("batches", "heads", "tiles")
# The members of a kernel's one argument that a launch sets, in the order of its values, and struct's code for each.
MEMBERS = {
    **dict.fromkeys(("q_ptr", "k_ptr", "v_ptr", "o_ptr", "lse_ptr"), "Q"),
    **dict.fromkeys((f"{axis}stride_{tensor}" for tensor in "qkvo" for axis in ("batch_", "nhead_", "")), "i"),
    **dict.fromkeys(("batch_stride_lse", "nhead_stride_lse"), "i"),
    **dict.fromkeys(("seqlen_q", "seqlen_k", "hdim_q", "hdim_v", "num_head_q", "nhead_ratio_qk"), "i"),
    "scale_s": "f",
}


@dataclass(frozen=True)
class CodeObject:
    dtype: str
    head_size: int
    name: str
    image: bytes
    threads: int
    block_m: int
    query_multiple: int  # 1 where it masks a ragged end
    key_multiple: int
    grid: Sequence[str]  # GRID_AXES, in its order
    offsets: Mapping[str, int]  # of MEMBERS
    argument_bytes: int
    origin: str  # the source's revision, for people

    @property
    def variant(self) -> str:
        return variant_name(self.dtype, self.head_size)

    def takes(self, queries: int, keys: int) -> bool:
        return not (queries % self.query_multiple or keys % self.key_multiple)

    def argument(self, values: Sequence[float]) -> bytes:
        """From a value for each of MEMBERS. All else is zero."""
        layout, in_its_order = self._packing
        return layout.pack(*in_its_order(values))

    @functools.cached_property
    def _packing(self) -> tuple[struct.Struct, Callable[[Sequence[float]], Any]]:
        members = sorted((self.offsets[name], place, code) for place, (name, code) in enumerate(MEMBERS.items()))
        layout = "<"
        for offset, _, code in members:
            layout += f"{offset - struct.calcsize(layout)}x{code}"
        layout += f"{self.argument_bytes - struct.calcsize(layout)}x"
        return struct.Struct(layout), operator.itemgetter(*(place for _, place, _ in members))


@dataclass(frozen=True)
class KernelSet:
    """One target's."""

    kernels: tuple[CodeObject, ...]

    @functools.cached_property
    def by_variant(self) -> dict[str, list[CodeObject]]:
        """Those that mask less come first, and are the faster."""
        found: dict[str, list[CodeObject]] = {}
        for kernel in sorted(self.kernels, key=lambda kernel: -kernel.key_multiple):
            found.setdefault(kernel.variant, []).append(kernel)
        return found

    @functools.cached_property
    def version(self) -> str:
        origins = ", ".join(dict.fromkeys(kernel.origin for kernel in self.kernels))
        return f"{origins}, build {hashlib.sha256(b''.join(kernel.image for kernel in self.kernels)).hexdigest()[:8]}"


def variant_name(dtype: str, head_size: int) -> str:
    return f"{dtype}-{head_size}"


def store() -> state.Store[KernelSet]:
    """By target."""
    return _store(state.home() / FILE_NAME)


@functools.cache
def _store(path: Path) -> state.Store[KernelSet]:
    return state.Store(path, from_json)


def save(arch: str, kernels: Sequence[CodeObject]) -> None:
    """In one step. Other variants that were built before stay. Raises UserError if the file cannot be written."""
    stored, new = store(), {kernel.variant for kernel in kernels}
    earlier = stored.entries().get(arch, KernelSet(())).kernels
    stored.put(arch, to_json([*(kernel for kernel in earlier if kernel.variant not in new), *kernels]))
    stored.require_saved()


def to_json(kernels: Iterable[CodeObject]) -> list[dict[str, Any]]:
    return [
        {**dataclasses.asdict(kernel), "image": base64.b64encode(zlib.compress(kernel.image)).decode()}
        for kernel in kernels
    ]


def from_json(entry: Iterable[Mapping[str, Any]]) -> KernelSet:
    """Raises for a damaged kernel, which would take the GPU's context with it. zlib holds the image's checksum."""
    try:
        kernels = tuple(
            CodeObject(**{**fields, "image": zlib.decompress(base64.b64decode(fields["image"]))}) for fields in entry
        )
        for kernel in kernels:
            kernel.argument([0] * len(MEMBERS))
            if sorted(kernel.grid) != list(GRID_AXES) or min(kernel.query_multiple, kernel.key_multiple) < 1:
                raise ValueError(f"no launch fits the {kernel.variant} kernel")
    except (zlib.error, struct.error) as error:
        raise ValueError(error) from None
    return KernelSet(kernels)
