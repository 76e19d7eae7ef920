"""One sampling run of a patched model: each forward pass goes under the guard, and the user hears what ran."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch import Tensor
from torch.compiler import is_compiling

from comfy.patcher_extension import WrappersMP, add_wrapper_with_key

from ...attention_backends.call import Call
from ...attention_backends.guard.guarded_run import GuardedRun
from ...attention_backends.names import HOST
from .. import events
from ..capture_files import keep_caught_call
from . import redo, report
from .calls import Observer
from .compiled import drop_graphs_without_op
from .evaluation import current
from .hook import Hook
from .override import HOOK
from .selection import Choice

WRAPPER_KEY = "attention_pack"
SIGMA_TOLERANCE = 1e-4  # Samplers take sigmas through logarithms and back.


class Sampling:
    def __init__(self, hook: Hook, observers: Sequence[Observer]) -> None:
        self.hook = hook
        self.observers = observers
        self.choices = [choice for choice in hook.choices if isinstance(choice, Choice)]
        # Reading the step waits for the GPU.
        self.needs_steps = bool(observers) or not all(choice.selection.covers_all_steps for choice in self.choices)
        self.guard = GuardedRun(self._tell, self._keep_call)
        self.uncovered_calls: Counter[str] = Counter()
        self.winners: dict[int, object] = {}  # by step
        self.guards_within = False  # whether _diffusion_model is known to run
        self._mutex = threading.Lock()

    @contextlib.contextmanager
    def running(self, model_options: dict[str, Any]) -> Iterator[None]:
        """`model_options` are the run's own copy. A wrapper that is added this late is the innermost."""
        # A lambda survives the deep copies that some samplers make of the options.
        wrapper = lambda *args, **kwargs: self._apply_model(*args, **kwargs)  # noqa: E731
        add_wrapper_with_key(WrappersMP.APPLY_MODEL, WRAPPER_KEY, wrapper, model_options, is_model_options=True)
        add_wrapper_with_key(
            WrappersMP.DIFFUSION_MODEL, WRAPPER_KEY, _diffusion_model, model_options, is_model_options=True
        )
        finished = False
        try:
            yield
            self.guard.finish()
            finished = True
        finally:
            calls = self.guard.calls + self.uncovered_calls
            for choice in self.choices:
                remarks = report.remarks(choice, self.winners, calls) if finished else []
                report.publish(choice, calls, self.guard.notes, remarks)

    def _apply_model(
        self,
        executor: Any,
        x: Tensor,
        t: Tensor,
        c_concat: Any = None,
        c_crossattn: Any = None,
        control: dict[str, Any] | None = None,
        transformer_options: dict[str, Any] | None = None,
        **conditioning: Any,
    ) -> Any:
        options = dict(transformer_options or {})
        hook = self.hook.beside(options.get(HOOK))
        options[HOOK] = hook.override
        step = step_of(options.get("sigmas", t), options.get("sample_sigmas")) if self.needs_steps else 0
        first = not self.winners
        self.winners[step] = hook.winner(step)
        evaluation = hook.evaluation(step)
        evaluation.observers, evaluation.run = self.observers, self
        forward = functools.partial(executor, x, t, c_concat, c_crossattn, control, options, **conditioning)
        states = vars(evaluation), control, options

        def guarded(forward: Callable[[], Any]) -> Any:
            return self.guard.evaluate(forward, x.device) if evaluation.requests else forward()

        def guarded_within(inner: Callable[[], Any]) -> Any:
            self.guards_within = True
            return guarded(redo.repeatable(inner, *states))

        with evaluation.as_current(guarded_within):
            if self.guards_within:
                out = forward()
            else:
                whole_pass = redo.repeatable(forward, *states, redo.cache_state(options))
                out = guarded(whole_pass)
                if first and drop_graphs_without_op(executor.class_obj.diffusion_model, evaluation):
                    out = guarded(whole_pass)
        with self._mutex:
            self.uncovered_calls[report.OTHER_NODE if evaluation.replacement else HOST] += evaluation.uncovered_calls
        return out

    def _tell(self, message: str, backend: str | None) -> None:
        events.send(events.GUARD, {"message": message, "backend": backend})

    def _keep_call(self, call: Call, backend: str, _cause: str) -> None:
        wanted = any(choice.selection.keep_caught_call for choice in self.choices)
        if wanted and (path := keep_caught_call(call, backend)):
            self.guard.notes.append(f"The call that {backend} failed on is in the output folder, as {path}.")


def _diffusion_model(executor: Any, *args: Any, **kwargs: Any) -> Any:
    """The best place for a redo, since EasyCache and all other wrappers then see one good pass.

    Some models have no such wrappers, and a compiled graph cannot hold a redo. So until this has run once,
    `_apply_model` guards from further out.
    """
    if is_compiling() or current.guard is None:
        return executor(*args, **kwargs)
    return current.guard(functools.partial(executor, *args, **kwargs))


def step_of(sigma: Tensor, schedule: Tensor | None) -> int:
    """A sigma between two of the schedule's, as midpoint samplers use, belongs to the earlier step."""
    if schedule is None:
        return 0
    level = float(sigma.max()) * (1 - SIGMA_TOLERANCE)
    levels = schedule.tolist()
    if levels[0] < levels[-1]:  # Unsampling runs the schedule backwards.
        return sum(later * (1 - 2 * SIGMA_TOLERANCE) <= level for later in levels[1:-1])
    return sum(later >= level for later in levels[1:-1])
