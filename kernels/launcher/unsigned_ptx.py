"""Retypes the products of `unsigned.py` before they are assembled. The PTX names the file of each instruction."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator
from unittest import mock

# No ptxas accepts this word, so a kernel that has unsigned bytes is either retyped or does not compile.
MARK = "unsigned_operand "
SIGNED, UNSIGNED = ".s32.s8.s8", ".s32.u8.s8"


def retyped(ptx: str) -> str:
    if MARK not in ptx:
        return ptx
    own_files = re.findall(r'\.file\s+(\d+)\s+"[^"]*\bunsigned\.py"', ptx)
    pieces = re.split(r"(?=\.loc\s)", ptx)
    result = "".join(each.replace(SIGNED, UNSIGNED) if each.split(None, 2)[1] in own_files else each for each in pieces)
    if UNSIGNED not in result:
        raise RuntimeError("this Triton's listing does not show which products are unsigned")
    return result.replace(MARK, "")


@contextlib.contextmanager
def retyping() -> Iterator[None]:
    """For the whole process, while it compiles for an NVIDIA GPU."""
    from triton import knobs
    from triton.backends.nvidia.compiler import CUDABackend

    make_ptx = CUDABackend.make_ptx
    with knobs.compilation.scope(), mock.patch.object(CUDABackend, "make_ptx", lambda *of: retyped(make_ptx(*of))):
        knobs.compilation.disable_line_info = False
        yield
