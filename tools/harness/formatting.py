"""Times, sizes and lines as a report shows them."""

from __future__ import annotations

from ...system.privacy import shareable


def format_seconds(seconds: float) -> str:
    if seconds >= 0.9995:
        return f"{seconds:.2f} s"
    return f"{seconds * 1e3:.3g} ms" if seconds >= 0.9995e-3 else f"{seconds * 1e6:.0f} us"


def format_bytes(size: float) -> str:
    return f"{size / 2**30:,.2f} GB" if size >= 2**30 else f"{size / 2**20:.1f} MB"


def printable(text: str) -> str:
    """Every line of a report passes through here."""
    return "".join(character if character.isprintable() else " " for character in shareable(text))
