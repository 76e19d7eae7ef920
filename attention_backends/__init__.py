"""The backends, the choice among them, and the guard. Importing this loads neither torch nor Triton."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .function.public import attention

__all__ = ["attention"]


def __getattr__(name: str) -> Any:
    if name == "attention":
        from .function.public import attention

        return attention
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
