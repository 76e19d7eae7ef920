"""Whose attention an error or a warning came through, by its stack or else by its words."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import NamedTuple

PACKAGE, NODE_PACK, COMFYUI, OURS, UNNAMED = "package", "node pack", "ComfyUI", "ours", "unnamed"
# Each package, by what its folder, its functions and messages about it call it.
_PACKAGES = {
    "sageattn3": r"sageattn3|sage ?attention ?3|attention3_sage",
    "sageattention": r"(?<![a-z])(?<!spas_)sage[ _-]?att(ention|n)|attention_sage",
    "flash_attn": r"flash[_-]attn|flash-?attention|flash attention (failed|error)|attention_flash",
    "xformers": r"xformers",
    "comfy_kitchen": r"kitchen.*att(ention|n)|attention.*kitchen|int8[_ ]attention",
}
_ATTENTION = re.compile(r"(?i)att(ention|n)|(?<![a-z])sage|sdpa")
_IN_PACKAGE = re.compile(r".*/(?:site|dist)-packages/(([^/:.]+).*)")
_IN_NODE_PACK = re.compile(r".*/custom_nodes/(([^/:]+).*)")
_IN_OUR_PACK = re.compile(r"(?i)/attention_backends/|/nodes/(patching|runs)/|attention.pack")
# Not the modules that hold attention's weights: nearly any error of a model passes through those.
_IN_COMFYUI = re.compile(
    r"comfy/.*:(attention\d?_\w+|\w+_attention)$"
    r"|comfy/ldm/modules/(attention\.py:(wrapper|<warning>)|sub_quadratic_attention)"
)
_PATH_OR_WEIGHT = re.compile(r"(?<!\S)\S*([/\\]|\.\d+\.)\S*")
_NAMES_ATTENTION = re.compile(r"(?i)(?<![\w.])(attention|sdpa)(?![\w(]|\.\w| mask)|att(ention|n)\w*\(\)|flash_att")


class Suspect(NamedTuple):
    kind: str
    name: str
    caller: str = ""  # the node pack that called a package


def suspect_of(message: str, stack: Sequence[str] = ()) -> Suspect | None:
    """`stack` holds frames as "path:function", innermost first. None where attention has no part in it."""
    in_packs = [match for frame in stack if (match := _IN_NODE_PACK.match(frame))]
    ours = {match[2] for match in in_packs if _IN_OUR_PACK.search(match[1])}
    in_packs = [match for match in in_packs if match[2] not in ours]
    patch = next((match[2] for match in in_packs if _ATTENTION.search(match[1])), "")
    raised_by = in_packs[0][2] if in_packs and in_packs[0][0] == stack[0] else ""
    in_comfyui = next((frame.rpartition(":")[2] for frame in stack if _IN_COMFYUI.search(frame)), "")
    words = _PATH_OR_WEIGHT.sub("", message)

    if package := next(filter(None, map(_package_in, stack)), None):
        return Suspect(PACKAGE, package, patch)
    if patch:
        return Suspect(NODE_PACK, patch)
    if any("/attention_backends/" in frame for frame in stack):
        return Suspect(OURS, "Attention Pack")
    if package := _package_named(in_comfyui) or _package_named(words):
        return Suspect(PACKAGE, package, raised_by)
    if in_comfyui:
        return Suspect(COMFYUI, "ComfyUI's attention" + f" ({in_comfyui})" * ("attention" in in_comfyui))
    if _NAMES_ATTENTION.search(words):
        return Suspect(NODE_PACK, raised_by) if raised_by else Suspect(UNNAMED, "attention")
    return None


def _package_named(text: str) -> str | None:
    return next((name for name, pattern in _PACKAGES.items() if re.search(pattern, text, re.IGNORECASE)), None)


def _package_in(frame: str) -> str | None:
    match = _IN_PACKAGE.match(frame)
    if not match or match[2] == "attention_pack":
        return None
    inside, folder = match[1], match[2]
    if folder == "comfy_kitchen":  # Most of it is about quantised weights.
        return folder if _ATTENTION.search(inside) else None
    if folder == "aiter":  # flash_attn's kernels on a Radeon
        return "flash_attn" if _ATTENTION.search(inside) else None
    return _package_named(folder) or (folder if _ATTENTION.search(folder) else None)
