"""What a backend is: a name, why it cannot run here, why it cannot take a call, and how to run one."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ..kernels.configs.tile import Tile
from ..system import tritons
from ..system.gpu import Gpu, detect
from .call import Call, dtype_name

FULL, INT8, FP8, SPARSE = "full", "int8", "fp8", "sparse"
HALF_DTYPES = (torch.float16, torch.bfloat16)
FLOAT_DTYPES = (*HALF_DTYPES, torch.float32, torch.float64)


class Tolerance(NamedTuple):
    """Relative errors of one head. Zeros score 1."""

    usual: float
    ceiling: float  # Sharp or unbalanced scores cost any INT8 kernel more than the usual, and are allowed up to this.


# Healthy kernels stay under 0.004 at full precision, and under 0.06 quantised.
TOLERANCES = {FULL: Tolerance(0.05, 0.05), INT8: Tolerance(0.1, 0.5), FP8: Tolerance(0.15, 0.5)}
TOLERANCES[SPARSE] = Tolerance(math.inf, math.inf)  # A fixed density has whatever error it has.


class Unsupported(Exception):
    """A backend cannot run here, or cannot take a call. The message says why, as a clause: "it takes no mask"."""


class SetAside(Unsupported):
    """The guard has set the backend aside."""


@dataclass(frozen=True)
class Limits:
    dtypes: tuple[torch.dtype, ...] = HALF_DTYPES
    max_head_size: int | None = 256
    head_sizes: tuple[int, ...] = ()  # where only some will do
    other_value_size: bool = False
    masks: bool = False
    causal: bool = True
    oblong_causal: bool = False  # with SDPA's meaning, where the first query sees the first key alone
    training: bool = False  # dropout and gradients

    def refusals(self, call: Call) -> list[str]:
        query, key, value = call.tensors
        size = max(query.shape[3], value.shape[3])
        oblong = query.shape[2] != key.shape[2]
        broken = {
            f"it does not take {dtype_name(query.dtype)}": query.dtype not in self.dtypes,
            f"it takes head sizes up to {self.max_head_size}, not {size}": size > (self.max_head_size or size),
            f"it takes head sizes {', '.join(map(str, self.head_sizes))}, not {size}": (
                self.head_sizes and size not in self.head_sizes
            ),
            "it needs values of the keys' head size": value.shape[3] != key.shape[3] and not self.other_value_size,
            "it takes no mask": call.mask is not None and not self.masks,
            "it has no causal attention": call.causal and not self.causal,
            "its causal attention needs as many queries as keys": (
                call.causal and self.causal and oblong and not self.oblong_causal
            ),
            "it has no dropout": call.dropout and not self.training,
            "it computes no gradients": call.needs_gradients and not self.training,
        }
        return [reason for reason, holds in broken.items() if holds]


NO_LIMITS = Limits(FLOAT_DTYPES, None, other_value_size=True, masks=True, oblong_causal=True, training=True)


class Backend:
    name: str
    description: str
    precision = FULL
    limits = Limits()
    kernel: str | None = None  # A bundled kernel takes tiles, splits its own launches and raises the overflow flag.
    gives_lse = False  # Its `run` fills `call.lse`.
    trusted = False  # Its output is watched for NaN, but not compared with the reference.

    def why_unavailable(self, device: torch.device) -> str | None:
        """Launches nothing."""
        return None

    def why_only_by_name(self, device: torch.device) -> str | None:
        """Why it runs here only for a user who names it: no race, default list or trial may. Imports nothing."""
        return None if self.precision == FULL else tritons.int8_hazard(detect(device), bundled=bool(self.kernel))

    def is_turned_off(self) -> bool:
        """Whether even asking `why_unavailable`, which imports its package, must wait until the user names it."""
        return False

    def refusals(self, call: Call) -> list[str]:
        """Asked only where the backend is available."""
        return self.limits.refusals(call)

    def tiles(self, call: Call, hand_set: Tile | None = None) -> tuple[Tile | None, ...]:
        """The ladder, best first. Raises Unsupported where it is empty."""
        return (None,)

    def run(self, call: Call, tile: Tile | None, overflow: Tensor | None) -> Tensor:
        """Returns B, H, N, D in any layout, and leaves the inputs as they are.

        Where `call.lse` is a tensor, fills it: in natural units, and -inf for a row without a key.
        """
        raise NotImplementedError

    def lse_refusals(self, call: Call) -> list[str]:
        """Why it has no log-sum-exp for a call that it otherwise takes."""
        if not self.gives_lse:
            return ["it gives no log-sum-exp"]
        return ["its log-sum-exp goes with neither dropout nor gradients"] * bool(call.dropout or call.needs_gradients)

    def tolerance(self, call: Call) -> Tolerance:
        """How far its output for this call, which it has just made, may be from exact attention."""
        return TOLERANCES[self.precision]

    def with_settings(self, max_error: float | None, density: float | None) -> Backend:
        """What serves a request that names this backend with these settings."""
        return self

    def hands_over(self, call: Call) -> tuple[str, str] | None:
        """The backend that serves such a call by design, and what to say of it: "runs short calls dense"."""
        return None

    def is_exact_for(self, call: Call) -> bool:
        return self.precision == FULL

    def competes(self, device: torch.device) -> bool:
        """Whether `auto` or `auto_quantized` may pick it."""
        return device.type == "cuda" and self.precision != FP8

    def build(self) -> str:
        """The version of what runs, beyond torch and Triton. A backend that was set aside returns when it changes."""
        return ""


def require_support(backend: Backend, call: Call) -> None:
    if reason := backend.why_unavailable(call.query.device):
        raise Unsupported(reason)
    if reasons := backend.refusals(call) or (call.wants_lse and backend.lse_refusals(call)):
        raise Unsupported(", and ".join(reasons))


def before_ampere(gpu: Gpu) -> str | None:
    """The reason of the kernels that need NVIDIA's sm80."""
    too_old = gpu.arch.startswith("sm") and int(gpu.arch[2:]) < 80
    return "it needs an Ampere GPU (RTX 30) or later" if too_old else None
