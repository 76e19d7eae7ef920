"""What gets measured: one attention call, made up from a shape or replayed from a capture. Needs no torch."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from ...system.errors import UserError

DTYPES = {"fp16": "float16", "bf16": "bfloat16", "fp32": "float32"}  # ours -> torch's
SIZE_LIMITS = {"batch": 65_535, "heads": 1024, "queries": 10**7, "keys": 10**7, "head_size": 1024}
MOST_FLOPS = 10**16  # half a minute for one call on the fastest GPUs
# Without a GPU the bundled kernels run under Triton's interpreter, which is slow.
CPU_TOKENS, CPU_MOST_SCORES = 64, 2**19
# A shape's option -> how `auto` files such a mask, and what it is.
MASKS = {
    "keybias": ("key bias", "a random bias per key"),
    "pairbias": ("pair bias", "a random bias per pair"),
    "regions": ("full mask", "two regional prompts as a boolean mask"),
    "addregions": ("full mask", "two regional prompts as an additive mask"),
}


@dataclass(frozen=True)
class Workload:
    name: str
    batch: int
    heads: int
    queries: int
    keys: int
    head_size: int
    dtype: str
    key_padding: float = 0.0  # the share of the keys, at the end, that a mask hides
    capture: str | None = None  # the file that holds the inputs; without one they are random
    remark: str = ""
    captured_masking: str = "unmasked"
    mask: str = ""  # one of MASKS
    peak: int = 0  # how many nats a query's own key stands above the rest
    far: bool = False  # whether the keys are shuffled, so that this one may be anywhere

    def __post_init__(self) -> None:
        for field, limit in SIZE_LIMITS.items():
            if not 1 <= getattr(self, field) <= limit:
                raise UserError(f"{self.name}: {field.replace('_', ' ')} must be from 1 to {limit:,}.")
        if self.dtype not in DTYPES:
            raise UserError(f"{self.name}: the dtype must be one of {', '.join(DTYPES)}, not {self.dtype!r}.")
        if not 0 <= self.key_padding < 1:
            raise UserError(f"{self.name}: padding is the percentage of keys to mask, from 0 to 99.")
        if self.mask and self.key_padding:
            raise UserError(f"{self.name}: give a padding or another mask, not both.")
        if self.flops > MOST_FLOPS:
            raise UserError(f"{self.name} takes {self.flops:.1e} FLOPs per call, and the limit is {MOST_FLOPS:.0e}.")

    @property
    def flops(self) -> int:
        return 4 * self.scores * self.head_size

    @property
    def scores(self) -> int:
        return self.batch * self.heads * self.queries * self.keys

    @property
    def masking(self) -> str:
        """In the words of `masking_by_content`."""
        if self.mask:
            return MASKS[self.mask][0]
        return "key mask" if self.key_padding else self.captured_masking

    @property
    def query_bytes(self) -> int:
        return self.batch * self.heads * self.queries * self.head_size * (4 if self.dtype == "fp32" else 2)

    @property
    def input_bytes(self) -> int:
        mask_numbers = self.queries * self.keys if self.mask not in ("", "keybias") else 0
        return self.query_bytes + 2 * self.query_bytes // self.queries * self.keys + 4 * mask_numbers

    def sizes(self) -> dict[str, Any]:
        """For reports, which are shared and so hold no path."""
        sizes = {name: getattr(self, name) for name in (*SIZE_LIMITS, "dtype", "key_padding")}
        if self.mask:
            sizes |= {"mask": self.mask, "masking": self.masking}
        return sizes | {name: value for name in ("peak", "far") if (value := getattr(self, name))}

    def describe(self) -> str:
        heads = f"{self.heads} head{'s' * (self.heads > 1)} of {self.head_size}"
        parts = [f"batch {self.batch}", heads, f"{self.queries} queries", f"{self.keys} keys", self.dtype]
        if self.key_padding:
            parts.append(f"the last {self.key_padding:.0%} of the keys masked")
        if self.mask:
            parts.append(MASKS[self.mask][1])
        if self.peak:
            place = "a key at random for each query" if self.far else "each query's own key"
            parts.append(f"scores that peak {self.peak} nats up on {place}")
        return ", ".join(filter(None, [*parts, self.remark]))

    def cut_for_cpu(self) -> Workload:
        queries, keys = min(self.queries, CPU_TOKENS), min(self.keys, CPU_TOKENS)
        return replace(self, batch=1, heads=1, queries=queries, keys=keys)
