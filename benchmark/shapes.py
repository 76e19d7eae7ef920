"""The attention shapes of well-known models, and shapes as users type them."""

from __future__ import annotations

import re
from collections.abc import Iterable

from ..system.errors import UserError
from .workload import DTYPES, Workload

NAMED_SHAPES = {
    shape.name: shape
    for shape in (
        Workload("sd15", 2, 8, 4096, 4096, 40, "fp16"),  # 512², with CFG
        Workload("sd15-mid", 2, 8, 1024, 1024, 80, "fp16"),
        Workload("sdxl", 2, 10, 4096, 4096, 64, "fp16"),  # 1024², with CFG
        Workload("sdxl-mid", 2, 20, 1024, 1024, 64, "fp16"),
        Workload("sdxl-cross", 2, 10, 4096, 77, 64, "fp16"),
        Workload("sdxl-upscale", 1, 10, 13440, 13440, 64, "fp16"),
        Workload("sd35", 2, 38, 4250, 4250, 64, "bf16"),  # Large at 1024²: 4096 image and 154 text tokens
        Workload("flux", 1, 24, 4608, 4608, 128, "bf16"),  # 1024²: 4096 image and 512 text tokens
        Workload("flux-kontext", 1, 24, 8704, 8704, 128, "bf16"),  # the same with a 1024² reference image
        Workload("qwen-image", 1, 24, 7017, 7017, 128, "bf16"),  # 1328²: 6889 image and 128 text tokens
        Workload("wan-480p", 1, 12, 32760, 32760, 128, "bf16"),  # 1.3B, 81 frames
        Workload("wan-cross", 1, 12, 32760, 512, 128, "bf16"),
        Workload("wan-720p", 1, 40, 75600, 75600, 128, "bf16"),  # 14B, 81 frames
    )
}
MAX_SHAPES = 64
SHAPE_SYNTAX = "BATCHxHEADSxQUERIESxKEYSxHEAD_SIZE[:DTYPE], such as 1x24x4608x4608x128:bf16"
_DTYPE_SPELLINGS = {torch_name: name for name, torch_name in DTYPES.items()}
_GIVEN_SHAPE = re.compile(r"([0-9]{1,12}(?:x[0-9]{1,12}){4})(?::(\w+))?")


def split_names(texts: Iterable[str]) -> list[str]:
    """The words of lists typed with commas, semicolons or spaces, each once."""
    return list(dict.fromkeys(word for text in texts for word in re.findall(r"[^\s,;]+", text.lower())))


def parse_shapes(texts: Iterable[str]) -> list[Workload]:
    words = split_names(re.sub(r"(?<=\d)\s*[xX×*]\s*(?=\d)", "x", text) for text in texts)
    if len(words) > MAX_SHAPES:
        raise UserError(f"{len(words)} shapes were given, and one run takes at most {MAX_SHAPES}.")
    names = dict.fromkeys(name for word in words for name in (NAMED_SHAPES if word == "all" else [word]))
    return [_parse_shape(name) for name in names]


def _parse_shape(word: str) -> Workload:
    if word in NAMED_SHAPES:
        return NAMED_SHAPES[word]
    given = _GIVEN_SHAPE.fullmatch(word)
    if not given:
        raise UserError(f"{word[:80]!r} is not a shape. Name one of {', '.join(NAMED_SHAPES)}, or give {SHAPE_SYNTAX}.")
    batch, heads, queries, keys, head_size = map(int, given[1].split("x"))
    dtype = given[2] or "fp16"
    return Workload(word, batch, heads, queries, keys, head_size, _DTYPE_SPELLINGS.get(dtype, dtype))
