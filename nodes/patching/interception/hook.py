"""Shares ComfyUI's one attention override between selectors and other nodes.

An override that calls the function it is given adds something to attention. It stays on top, in either node order.
One that never looks at that function is a choice of backend, as a selector is, and of those the last one wins.
"""

from __future__ import annotations

import dis
import functools
from types import CodeType, FunctionType

from ..forward_pass.selection import Choice
from ..timing.clock import TimedEvaluation
from .override import Override, layer, make_override


class Hook:
    """`choices` are in the nodes' order. `override` is the function to hand to ComfyUI."""

    def __init__(self, choices: tuple[Choice | Override, ...] = (), on_top: Override | None = None) -> None:
        self.choices = choices
        self.on_top = on_top
        ours = make_override(self.evaluation(step=0))
        self.override = layer(on_top, ours) if on_top else ours

    def beside(self, found: Override | None) -> Hook:
        """This hook and the override that a later node left in its place."""
        if found is None or found is self.override:
            return self
        return Hook((*self.choices, found)) if replaces_attention(found) else Hook(self.choices, found)

    def choosing(self, *choices: Choice) -> Hook:
        return Hook(self.choices + choices, self.on_top)

    def winner(self, step: int) -> Choice | Override | None:
        last_first = reversed(self.choices)
        return next((one for one in last_first if not isinstance(one, Choice) or one.selection.covers(step)), None)

    def evaluation(self, step: int) -> TimedEvaluation:
        winner = self.winner(step)
        if isinstance(winner, Choice):
            return TimedEvaluation(winner.selection, step=step)
        return TimedEvaluation(None, winner, step)


def replaces_attention(override: Override) -> bool:
    return isinstance(override, FunctionType) and not _reads_first_argument(override.__code__)


@functools.lru_cache(maxsize=32)
def _reads_first_argument(code: CodeType) -> bool:
    if not code.co_argcount or (name := code.co_varnames[0]) in code.co_cellvars:
        return True
    operands = (step.argval for step in dis.get_instructions(code) if "LOAD_FAST" in step.opname)
    return any(name in (operand if isinstance(operand, tuple) else (operand,)) for operand in operands)
