"""Attention Pack: the public names, and ComfyUI's entry point.

Importing this loads neither torch nor Triton, so that the doctor still runs where they are broken.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .attention_backends import attention

__version__ = "0.3.0"
__all__ = ["WEB_DIRECTORY", "attention", "comfy_entrypoint"]

WEB_DIRECTORY = "web"


async def comfy_entrypoint() -> Any:
    from .nodes import AttentionPackExtension

    return AttentionPackExtension()


def __getattr__(name: str) -> Any:
    if name == "attention":
        from .attention_backends import attention

        globals()[name] = attention
        return attention
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
