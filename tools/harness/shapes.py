"""The attention shapes of well-known models, and shapes as users type them."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import replace

from ...system.errors import UserError
from .workload import DTYPES, MASKS, Workload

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
        Workload("h3", 1, 56, 37838, 37838, 128, "bf16"),  # 1344×768, 124 frames: 37296 video, 414 sound, 128 text
        Workload("ltx2", 1, 32, 14080, 14080, 128, "bf16"),  # 1280×704, 121 frames
        Workload("z-image", 1, 30, 4224, 4224, 128, "bf16"),  # 1024²: 4096 image and 128 text tokens
        Workload("animatediff", 8192, 8, 16, 16, 40, "fp16"),  # the motion module at 512², 16 frames, with CFG
        Workload("vae", 1, 1, 16384, 16384, 512, "bf16"),  # SD's and Flux's, at 1024²
        Workload("vae-2k", 1, 1, 65536, 65536, 512, "bf16"),
        Workload("wan-vae", 1, 1, 14400, 14400, 384, "bf16"),  # Wan 2.1's and Qwen-Image's, one frame of 720p
    )
}
MAX_SHAPES = 64
SHAPE_SYNTAX = "BATCHxHEADSxQUERIESxKEYSxHEAD_SIZE, such as 1x24x4608x4608x128"
MAX_TEXT_LENGTH = 4096
_DTYPE_SPELLINGS = {torch_name: name for name, torch_name in DTYPES.items()}
_GIVEN_SHAPE = re.compile(r"[0-9]{1,12}(?:x[0-9]{1,12}){4}")
_PADDING = re.compile(r"pad([0-9]{1,3})%?")
_PEAK = re.compile(r"(far)?peak([0-9]{1,3})")


def split_names(texts: Iterable[str]) -> list[str]:
    """The words of lists typed with commas, semicolons or spaces, each once."""
    text = " ".join(texts).lower()
    if len(text) > MAX_TEXT_LENGTH:
        raise UserError(f"A list of names may be {MAX_TEXT_LENGTH} characters long, and this one has {len(text)}.")
    text = re.sub(r"(?<=\d)\s*[x×*]\s*(?=\d)", "x", text)
    return list(dict.fromkeys(re.findall(r"[^\s,;\"'\ufeff]+", text)))


def parse_shapes(texts: Iterable[str]) -> list[Workload]:
    names = dict.fromkeys(name for word in split_names(texts) for name in (NAMED_SHAPES if word == "all" else [word]))
    if len(names) > MAX_SHAPES:
        raise UserError(f"{len(names)} shapes were given, and one run takes at most {MAX_SHAPES}.")
    return [_parse_shape(name) for name in names]


def is_named(workload: Workload) -> bool:
    return workload.name.partition(":")[0] in NAMED_SHAPES


def _parse_shape(word: str) -> Workload:
    sizes, *options = word.split(":")
    if sizes in NAMED_SHAPES:
        workload = replace(NAMED_SHAPES[sizes], name=word)
    elif _GIVEN_SHAPE.fullmatch(sizes):
        batch, heads, queries, keys, head_size = map(int, sizes.split("x"))
        workload = Workload(word, batch, heads, queries, keys, head_size, "fp16")
    else:
        raise UserError(f"{word[:80]!r} is not a shape. Name one of {', '.join(NAMED_SHAPES)}, or give {SHAPE_SYNTAX}.")
    for option in options:
        if padding := _PADDING.fullmatch(option):
            workload = replace(workload, key_padding=int(padding[1]) / 100)
        elif peak := _PEAK.fullmatch(option):
            workload = replace(workload, peak=int(peak[2]), far=bool(peak[1]))
        elif option in MASKS:
            workload = replace(workload, mask=option)
        elif (dtype := _DTYPE_SPELLINGS.get(option, option)) in DTYPES:
            workload = replace(workload, dtype=dtype)
        else:
            options = [*DTYPES, *MASKS]
            raise UserError(f"{word[:80]!r}: after a colon comes {', '.join(options)}, or the like of pad25 or peak15.")
    return workload
