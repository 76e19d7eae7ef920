"""A compiled kernel as plain data, which travels from the compiler's process."""

from __future__ import annotations

import base64
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

LISTINGS = ("ttgir", "ptx", "amdgcn")
IMAGES = ("cubin", "hsaco")
_PTX_PARAMETER = re.compile(r"\.param +(?:\.align (\d+) +)?\.[a-z](\d+)\b[^,\[]*(?:\[(\d+)\])?")


@dataclass(frozen=True, eq=False)
class Binary:
    """Its fields are named as those of Triton's CompiledKernel."""

    name: str
    hash: str
    metadata: Any
    asm: Mapping[str, Any]

    @classmethod
    def from_json(cls, fields: Mapping[str, Any]) -> Binary:
        metadata = json.loads(fields["metadata"], object_hook=lambda found: SimpleNamespace(**found))
        images = {kind: base64.b64decode(text) for kind, text in fields["images"].items()}
        return cls(metadata.name, fields["hash"], metadata, {**fields["listings"], **images})

    @property
    def image(self) -> bytes:
        return next(self.asm[kind] for kind in IMAGES if kind in self.asm)

    @property
    def threads(self) -> int:
        return int(self.metadata.num_warps * self.metadata.target.warp_size)

    def parameters(self) -> list[tuple[int, int]]:
        """The offset and size of each, as the code itself declares them. Triton's own scratch pointers come last."""
        if "amdgcn" in self.asm:
            return _amd_parameters(self.asm["amdgcn"])
        return _nvidia_parameters(self.asm["ptx"], self.name)


def to_json(compiled: Any) -> dict[str, Any]:
    """From one of Triton's CompiledKernel objects."""
    return {
        "hash": compiled.hash,
        "metadata": json.dumps(compiled.metadata._asdict(), default=vars),
        "listings": {kind: compiled.asm[kind] for kind in LISTINGS if kind in compiled.asm},
        "images": {kind: base64.b64encode(compiled.asm[kind]).decode() for kind in IMAGES if kind in compiled.asm},
    }


def _amd_parameters(listing: str) -> list[tuple[int, int]]:
    note = listing.partition(".amdgpu_metadata")[2]
    found = re.findall(r"\.offset: +(\d+)\s[^-]*?\.size: +(\d+)\s[^-]*?\.value_kind: +(\w+)", note)
    return [(int(offset), int(size)) for offset, size, kind in found if not kind.startswith("hidden")]


def _nvidia_parameters(listing: str, name: str) -> list[tuple[int, int]]:
    parameters, offset = [], 0
    for alignment, bits, count in _PTX_PARAMETER.findall(listing.partition(f".entry {name}(")[2].partition(")")[0]):
        size = int(bits) // 8 * int(count or 1)
        offset += -offset % int(alignment or size)
        parameters.append((offset, size))
        offset += size
    return parameters
