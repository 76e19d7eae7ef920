"""What the loader and the teams are handed."""

from __future__ import annotations

from typing import Any, NamedTuple

from .rings import Ring


class Operands(NamedTuple):
    """Descriptors of B,H,N,D tensors."""

    query: Any
    key: Any
    value: Any
    out: Any


class Shared(NamedTuple):
    q: Ring  # a slot per team
    k: Ring
    v: Ring
    addends: Any
    results: Any  # a block per team, on its way out


class Masking(NamedTuple):
    """Each is a pointer, and then its strides. Without a mask, the pointers are None."""

    mask: Any
    schedules: Any
    live: Any
    key_rows: Any  # A descriptor cannot leave out dead keys, so K and V are here again.
    value_rows: Any
