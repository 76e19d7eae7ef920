"""Our sparse attention kernel."""

from __future__ import annotations

import functools

import torch
from torch import Tensor

from ...kernels import sparse
from ...kernels.configs import config
from ...kernels.configs.tile import Tile
from ...kernels.launcher.watchdog import flops_per_launch
from ...system.gpu import detect
from ..backend import INT8, SPARSE, TOLERANCES, Backend, Tolerance
from ..call import Call
from ..names import DEFAULT_MAX_ERROR, INT8_NAME, SAGE_NAME
from ..state import sparse_memory
from .bases.bundled import Bundled
from .sage_triton_int8 import BACKEND as BOTH_INT8

FEWEST_KEYS, FEWEST_QUERIES = 8192, 2048
# Of the longest launch: about 2 ms of dense attention, below which our own launches would cost more than they save.
LEAST_WORK = 1 / 50
# The guard judges a head by a few rows, which may be several times worse than its average. Zeros score 1.
ROW_SPREAD, LEAST_ALLOWANCE, MOST_ALLOWANCE = 5, 0.5, 0.95


@functools.cache
def dense_name(device: torch.device) -> str:
    """The backend for what sparse attention leaves dense: our fastest INT8 kernel on this GPU."""
    return INT8_NAME if BOTH_INT8.competes(device) and not BOTH_INT8.why_unavailable(device) else SAGE_NAME


class SparseTriton(Bundled):
    name = "sparse_triton"
    description = "The pack's sparse attention, for video: skips what matters least, and measures its error"
    precision = SPARSE
    kernel = config.SPARSE
    gives_lse = False

    def __init__(self, max_error: float = DEFAULT_MAX_ERROR, density: float | None = None) -> None:
        self.max_error, self.density = max_error, density

    def with_settings(self, max_error: float | None, density: float | None) -> Backend:
        if max_error is None and density is None:
            return self
        return SparseTriton(max_error or DEFAULT_MAX_ERROR, density)

    def hands_over(self, call: Call) -> tuple[str, str] | None:
        why = self._why_dense(call)
        return (dense_name(call.query.device), f"runs {why} dense") if why else None

    def _why_dense(self, call: Call) -> str | None:
        queries, keys = call.query.shape[2], call.key.shape[2]
        size = max(call.query.shape[3], call.value.shape[3])
        if call.wants_lse:
            return "calls that ask for the log-sum-exp"
        if call.masking not in ("unmasked", "key mask"):
            return "calls whose mask differs between queries"
        if call.mask is not None and call.mask.shape[1] > call.key.shape[1]:
            return "calls whose mask differs within a group of heads"
        if size > sparse.MAX_HEAD_SIZE or keys > sparse.MAX_TOKENS:
            return f"head sizes above {sparse.MAX_HEAD_SIZE} and lengths above {sparse.MAX_TOKENS:,}"
        if self.density is not None:
            return None
        is_light = call.query.is_cuda and 4 * call.pairs * size < LEAST_WORK * flops_per_launch(
            detect(call.query.device)
        )
        return "short calls and cross attention" if keys < FEWEST_KEYS or queries < FEWEST_QUERIES or is_light else None

    def tiles(self, call: Call, hand_set: Tile | None = None) -> tuple[Tile, ...]:
        return super().tiles(call)

    def run(self, call: Call, tile: Tile | None, overflow: Tensor | None) -> Tensor:
        from ...kernels.sparse.forward import Settings, forward

        assert tile is not None
        place = sparse_memory.place_of(call)
        settings = Settings(self.max_error, self.density, *place.exact)
        arguments = (*call.tensors, call.mask, call.softmax_scale, settings, tile, detect(call.query.device), overflow)
        earlier = place.recall()
        result = forward(*arguments, earlier.pattern.to(call.query.device) if earlier else None)
        place.learn(earlier, result.pattern, result.findings, result.is_budgeted)
        return result.out

    def tolerance(self, call: Call) -> Tolerance:
        if self.density == 1:
            return TOLERANCES[INT8]
        allowed = min(max(ROW_SPREAD * self.max_error, LEAST_ALLOWANCE), MOST_ALLOWANCE)
        return Tolerance(allowed, allowed) if self.density is None else TOLERANCES[SPARSE]

    def competes(self, device: torch.device) -> bool:
        return False


BACKEND = SparseTriton()
