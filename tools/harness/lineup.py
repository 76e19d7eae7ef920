"""Which backends a benchmark compares."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from ...attention_backends.names import (
    AUTO_NAMES,
    BACKEND_NAMES,
    INT8_NAME,
    SAGE_NAME,
    SPARSE_NAME,
    check_name,
    check_sparsity,
)
from ...system.errors import UserError
from .row import BASELINE
from .shapes import split_names

# These are only for comparison: no selector runs them, so they cannot win.
PATCHED_SAGE, SOL, SPARK = "sageattention_32x16", "kitchen_sol", "kitchen_spark"
SPARSE_PEERS = (SOL, SPARK)
FIXED_DENSITY = f"{SPARSE_NAME}@10%"
GROUPS = {
    "all": tuple(name for name in BACKEND_NAMES if name != SPARSE_NAME),
    "sparse": (SAGE_NAME, INT8_NAME, SPARSE_NAME, f"{SPARSE_NAME}@0.1", FIXED_DENSITY, *SPARSE_PEERS),
}
_OTHER_PRECISIONS = {"auto": "full", "auto_quantized": "int8", PATCHED_SAGE: "int8", SOL: "sparse", SPARK: "sparse"}
_SETTING = re.compile(rf"{SPARSE_NAME}@([0-9]{{0,3}}\.?[0-9]{{1,6}})(%?)")


class Entrant(NamedTuple):
    backend: str
    max_error: float | None = None
    density: float | None = None

    @property
    def goes_by_error(self) -> bool:
        return self.backend == SPARSE_NAME and self.density is None


class Lineup(list[str]):
    """Backends' names. `unasked` are those that only "all" brought in."""

    unasked: frozenset[str] = frozenset()


def asked_for(backends: Sequence[str]) -> list[str]:
    """The backends that the user has named, without their settings."""
    unasked = backends.unasked if isinstance(backends, Lineup) else ()
    return [entrant(name).backend for name in backends if name not in unasked]


def parse_backends(texts: Iterable[str]) -> Lineup:
    """Names, the words of GROUPS, and `-name` to leave one out. The baseline always runs, and first."""
    words = split_names(texts)
    left_out = [word[1:] for word in words if word.startswith("-")]
    named = [word for word in words if not word.startswith("-")] or ["all"]
    names = [name for word in named for name in GROUPS.get(word, [word])]
    for name in (*names, *left_out):
        if name not in _OTHER_PRECISIONS:
            check_name(entrant(name).backend)
    if BASELINE in left_out:
        raise UserError(f"{BASELINE} cannot be left out: every speed-up is measured against it.")
    chosen = dict.fromkeys([BASELINE, *(name for name in names if name not in left_out)])
    lineup = Lineup(sorted(chosen, key=lambda name: name in AUTO_NAMES))  # They choose among those before them.
    lineup.unasked = frozenset(chosen) - {name for word in named if word != "all" for name in GROUPS.get(word, [word])}
    return lineup


def entrant(name: str) -> Entrant:
    """sparse_triton@0.1 sets max_error, and sparse_triton@10% the density."""
    if not name.startswith(f"{SPARSE_NAME}@"):
        return Entrant(name)
    if not (setting := _SETTING.fullmatch(name)):
        raise UserError(f"{name[:80]!r}: after the @ comes a max_error such as 0.1, or a density such as 10%.")
    number = float(setting[1])
    found = Entrant(SPARSE_NAME, density=number / 100) if setting[2] else Entrant(SPARSE_NAME, max_error=number)
    check_sparsity(found.max_error, found.density)
    return found


def for_random_inputs(names: Iterable[str]) -> list[str]:
    """They have no structure, so that any max_error would run dense."""
    return list(dict.fromkeys(FIXED_DENSITY if entrant(name).goes_by_error else name for name in names))


def precision_of(name: str) -> str:
    from ...attention_backends.registry import BACKENDS

    return _OTHER_PRECISIONS.get(name) or BACKENDS[entrant(name).backend].precision
