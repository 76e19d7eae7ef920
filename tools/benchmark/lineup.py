"""Which backends a benchmark compares."""

from __future__ import annotations

from collections.abc import Iterable

from ...attention_backends.names import AUTO_NAMES, BACKEND_NAMES, check_name
from ...system.errors import UserError
from .report import BASELINE
from .shapes import split_names

PATCHED_SAGE = "sageattention_32x16"  # Only for comparison: no selector runs it, so it cannot win.
_OTHER_PRECISIONS = {"auto": "full", "auto_quantized": "int8", PATCHED_SAGE: "int8"}


def parse_backends(texts: Iterable[str]) -> list[str]:
    """Names, `all`, and `-name` to leave one out. The baseline always runs, and first."""
    words = split_names(texts)
    left_out = [word[1:] for word in words if word.startswith("-")]
    named = [word for word in words if not word.startswith("-")] or ["all"]
    names = [name for word in named for name in (BACKEND_NAMES if word == "all" else [word])]
    for name in (*names, *left_out):
        if name != PATCHED_SAGE:
            check_name(name)
    if BASELINE in left_out:
        raise UserError(f"{BASELINE} cannot be left out: every speed-up is measured against it.")
    chosen = dict.fromkeys([BASELINE, *(name for name in names if name not in left_out)])
    return sorted(chosen, key=lambda name: name in AUTO_NAMES)  # They choose among the others, so those go first.


def precision_of(name: str) -> str:
    from ...attention_backends.registry import BACKENDS

    return _OTHER_PRECISIONS.get(name) or BACKENDS[name].precision
