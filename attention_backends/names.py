"""The backends' names, which are the same on every machine. Needs no torch."""

from __future__ import annotations

import difflib
import pkgutil
from pathlib import Path

from ..system.errors import UserError

AUTO, AUTO_QUANTIZED = AUTO_NAMES = ("auto", "auto_quantized")
HOST = "comfyui"  # stands for ComfyUI's own attention in counts and timings, and cannot be asked for
LAST_RESORT = "sdpa_math"  # where fallback ends
SPARSE_NAME, SAGE_NAME, INT8_NAME = "sparse_triton", "sage_triton", "sage_triton_int8"
DEFAULT_MAX_ERROR, LEAST_MAX_ERROR, MOST_MAX_ERROR = 0.17, 0.01, 0.5
_ADAPTERS = str(Path(__file__).with_name("adapters"))  # They import this file, so it does not import them.
ADAPTER_NAMES = tuple(sorted(module.name for module in pkgutil.iter_modules([_ADAPTERS]) if not module.ispkg))
BACKEND_NAMES = (*AUTO_NAMES, *ADAPTER_NAMES)


def check_name(name: object) -> None:
    if name not in BACKEND_NAMES:
        close = difflib.get_close_matches(str(name).strip().lower(), BACKEND_NAMES, n=1)
        hint = f" Did you mean {close[0]!r}?" if close else ""
        raise UserError(f"There is no backend {repr(name)[:80]}.{hint} Choose one of: {', '.join(BACKEND_NAMES)}.")


def check_sparsity(max_error: float | None, density: float | None) -> None:
    if max_error is not None and not LEAST_MAX_ERROR <= max_error <= MOST_MAX_ERROR:
        raise UserError(
            f"max_error is a relative error from {LEAST_MAX_ERROR} to {MOST_MAX_ERROR}, not {max_error}. "
            f"Try {DEFAULT_MAX_ERROR}; for less error than that range, choose sage_triton."
        )
    if density is not None and not 0 < density <= 1:
        raise UserError(f"density is a share above 0 and up to 1, such as 0.1, not {density}.")
