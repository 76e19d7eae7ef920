"""The backends' names, which are the same on every machine. Needs no torch."""

from __future__ import annotations

import difflib
import pkgutil

from ..system.errors import UserError
from . import adapters

AUTO, AUTO_QUANTIZED = AUTO_NAMES = ("auto", "auto_quantized")
HOST = "comfyui"  # stands for ComfyUI's own attention in counts and timings, and cannot be asked for
LAST_RESORT = "sdpa_math"  # where fallback ends
ADAPTER_NAMES = tuple(sorted(module.name for module in pkgutil.iter_modules(adapters.__path__)))
BACKEND_NAMES = (*AUTO_NAMES, *ADAPTER_NAMES)


def check_name(name: object) -> None:
    if name not in BACKEND_NAMES:
        close = difflib.get_close_matches(str(name).strip().lower(), BACKEND_NAMES, n=1)
        hint = f" Did you mean {close[0]!r}?" if close else ""
        raise UserError(f"There is no backend {repr(name)[:80]}.{hint} Choose one of: {', '.join(BACKEND_NAMES)}.")
