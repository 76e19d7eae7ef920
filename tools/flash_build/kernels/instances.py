"""Chooses among the generated instances by their files' names."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from ....kernels.composable import DTYPES, HEAD_SIZES
from ....kernels.composable.code_objects import variant_name
from ....system.errors import UserError
from .source import Unfit

VARIANTS = tuple(variant_name(dtype, size) for dtype in DTYPES for size in HEAD_SIZES)
# Other pipelines are of other kernels, or need what the card may not have. "s" pads queries, "sk" keys, "d" heads.
_NAME = re.compile(
    r"fmha_fwd_d(?P<size>\d+)_(?P<dtype>fp16|bf16)_batch_b(?P<block_m>\d+)x.*_qr(?:_async|_hpad)?_vr_"
    r"(?:npad|p(?P<queries>s(?!k))?(?P<keys>sk)?(?P<heads>[dv]*))_nlogits_(?!.*_(?:skip|sink)_).*\.cpp"
)


@dataclass(frozen=True)
class Instance:
    path: Path
    dtype: str
    head_size: int
    block_m: int
    pads_queries: bool
    pads_keys: bool
    pads_heads: bool

    @property
    def name(self) -> str:
        return f"{variant_name(self.dtype, self.head_size)}-{'ragged' if self.pads_keys else 'whole'}"


def choose_variants(named: str | None) -> tuple[str, ...]:
    if named is None:
        return VARIANTS
    variants = tuple(dict.fromkeys(re.split(r"[,;\s]+", named.strip(",; ").lower())))
    if unknown := [variant for variant in variants if variant not in VARIANTS]:
        raise UserError(f"--only takes some of {', '.join(VARIANTS)}, and not '{unknown[0]}'.")
    return variants


def choose(files: Iterable[Path], variants: Sequence[str]) -> list[Instance]:
    """For each variant one that takes any lengths, and where there is one, a faster one for whole tiles of keys."""
    # Padding a head narrows the loads, and the largest tile is the one for long sequences.
    offered = sorted(filter(None, map(_read_name, sorted(files))), key=lambda one: (one.pads_heads, -one.block_m))
    chosen = []
    for variant in variants:
        own = [one for one in offered if variant_name(one.dtype, one.head_size) == variant]
        ragged = next((one for one in own if one.pads_queries and one.pads_keys), None)
        if ragged is None:
            raise Unfit(f"it generates no {variant} kernel for any lengths")
        chosen += [ragged, *[one for one in own if not one.pads_keys][:1]]
    return chosen


def _read_name(path: Path) -> Instance | None:
    if (name := _NAME.fullmatch(path.name)) is None:
        return None
    padding = (bool(name[part]) for part in ("queries", "keys", "heads"))
    return Instance(path, name["dtype"], int(name["size"]), int(name["block_m"]), *padding)
