"""Gives a forward pass one stretch of Python's stack.

From 3.11 on, that stack comes in chunks of 16 KiB, which are mapped and unmapped by every call that crosses an edge.
Wrappers around a model can push such an edge into its innermost layers: SDXL then pays 2,700 page faults a step.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

Result = TypeVar("Result")


def with_stack_room(forward: Callable[[], Result]) -> Result:
    return forward()


# A frame of just over 64 KiB gets a chunk of 128, and leaves the rest to the frames that follow.
with_stack_room.__code__ = with_stack_room.__code__.replace(co_stacksize=8200)
