"""What gets measured: one attention call, made up from a shape or replayed from a capture."""

from __future__ import annotations

from dataclasses import asdict, dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple

from ..system.errors import UserError

if TYPE_CHECKING:
    import torch  # Only child processes touch tensors, and their parent starts seconds sooner without it.

DTYPES = {"fp16": "float16", "bf16": "bfloat16", "fp32": "float32"}  # ours -> torch's
SIZE_LIMITS = {"batch": 65_535, "heads": 1024, "queries": 10**7, "keys": 10**7, "head_size": 1024}
# Without a GPU the bundled kernels run under Triton's interpreter, which takes about a second at this size.
CPU_HEADS, CPU_TOKENS = 2, 128


class Inputs(NamedTuple):
    """The arguments of one call, as B,H,N,D views."""

    query: torch.Tensor
    key: torch.Tensor
    value: torch.Tensor
    mask: torch.Tensor | None = None
    causal: bool = False
    scale: float | None = None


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

    def __post_init__(self) -> None:
        for field, limit in SIZE_LIMITS.items():
            if not 1 <= getattr(self, field) <= limit:
                raise UserError(f"{self.name}: {field.replace('_', ' ')} must be from 1 to {limit:,}.")
        if self.dtype not in DTYPES:
            raise UserError(f"{self.name}: the dtype must be one of {', '.join(DTYPES)}, not {self.dtype!r}.")
        if not 0 <= self.key_padding < 1:
            raise UserError(f"Key padding is the share of keys to mask, from 0 to under 1, not {self.key_padding}.")

    @property
    def flops(self) -> int:
        return 4 * self.batch * self.heads * self.queries * self.keys * self.head_size

    @property
    def query_bytes(self) -> int:
        return self.batch * self.heads * self.queries * self.head_size * (4 if self.dtype == "fp32" else 2)

    @property
    def input_bytes(self) -> int:
        return self.query_bytes + 2 * self.query_bytes // self.queries * self.keys

    def sizes(self) -> dict[str, Any]:
        """For reports, which are shared and so hold no path."""
        return {name: value for name, value in asdict(self).items() if name not in ("name", "capture", "remark")}

    def describe(self) -> str:
        heads = f"{self.heads} head{'s' * (self.heads > 1)} of {self.head_size}"
        parts = [f"batch {self.batch}", heads, f"{self.queries} queries", f"{self.keys} keys", self.dtype]
        if self.key_padding:
            parts.append(f"the last {self.key_padding:.0%} of the keys masked")
        return ", ".join(filter(None, [*parts, self.remark]))

    def cut_for_cpu(self) -> Workload:
        queries, keys = min(self.queries, CPU_TOKENS), min(self.keys, CPU_TOKENS)
        return replace(self, batch=1, heads=min(self.heads, CPU_HEADS), queries=queries, keys=keys)

    def inputs(self, device: torch.device, seed: int | None) -> Inputs:
        """Without a seed, made-up tensors are left unwritten, which is enough for compiling and costs no memory."""
        import torch

        from .captures import read_inputs

        if self.capture:
            return read_inputs(self.capture, device)
        generator = None if seed is None else torch.Generator(device).manual_seed(seed)

        def normal(tokens: int) -> torch.Tensor:
            size = (self.batch, tokens, self.heads, self.head_size)  # ComfyUI's order in memory
            tensor = torch.empty(size, device=device, dtype=getattr(torch, DTYPES[self.dtype]))
            return (tensor if generator is None else tensor.normal_(generator=generator)).transpose(1, 2)

        mask = None
        if self.key_padding:
            kept = max(1, round(self.keys * (1 - self.key_padding)))
            mask = (torch.arange(self.keys, device=device) < kept).repeat(self.batch, 1, 1, 1)
        return Inputs(normal(self.queries), normal(self.keys), normal(self.keys), mask)
