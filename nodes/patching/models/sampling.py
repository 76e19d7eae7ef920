"""One sampling run of a patched model: each forward pass goes under the guard, and the user hears what ran."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from comfy.patcher_extension import WrappersMP, add_wrapper_with_key

from ....system.errors import UserError
from ..forward_pass import allocation_graph, redo
from ..forward_pass.calls import HOOK, Observer
from ..forward_pass.evaluation import CONDITIONING, CONTROLNET, MODEL, Evaluation, current
from ..forward_pass.selection import Choice
from ..forward_pass.sparse.sparsity import SparseRun
from ..forward_pass.swaps import Swap, swapped
from ..interception import ambient, preferred
from ..interception.coverage import Coverage
from ..interception.hook import Hook
from ..interception.taps import SOFTMAX_TAPS, TAPS
from ..timing import receipt
from ..timing.clock import Clock, TimedEvaluation
from . import memory_estimate, report, restart
from .encoders import ENCODER_HOOKS
from .report import Tally

WRAPPER_KEY = "attention_pack"
SIGMA_TOLERANCE = 1e-4  # Samplers take sigmas through logarithms and back.


class Sampling:
    """`default` is the always-on setting, which gets the steps that no node chose for."""

    def __init__(self, hook: Hook, observers: Sequence[Observer], default: Choice | None = None) -> None:
        self.hook = hook
        self.observers = observers
        self.default = default
        self.tallies = {each: Tally(each) for each in (*hook.choices, default) if isinstance(each, Choice)}
        # Reading the step waits for the GPU.
        by_step = (choice.selection.is_sparse or not choice.selection.covers_all_steps for choice in self.tallies)
        self.needs_steps = bool(observers) or any(by_step)
        self.winners: dict[int, object] = {}  # by step
        self.guards_within = False  # whether _diffusion_model is known to run
        self.ended = False  # Another pack may have kept one of the run's stand-ins.
        self.clock = Clock() if any(choice.is_shown for choice in self.tallies) else None
        self.coverage: Coverage | None = None
        self.keeps_preferences = False  # of the checkpoint, on the steps of the always-on setting

    @contextlib.contextmanager
    def running(self, guider: Any, steps: int) -> Iterator[None]:
        """The guider's options are the run's own copy. A wrapper that is added this late is the innermost."""
        options, model = guider.model_options, guider.model_patcher
        wrappers = {
            # A lambda survives the deep copies that some samplers make of the options.
            WrappersMP.SAMPLER_SAMPLE: lambda *args, **kwargs: self._sample(*args, **kwargs),
            WrappersMP.APPLY_MODEL: lambda *args, **kwargs: self._apply_model(*args, **kwargs),
            WrappersMP.DIFFUSION_MODEL: _diffusion_model,
        }
        for place, wrapper in wrappers.items():
            add_wrapper_with_key(place, WRAPPER_KEY, wrapper, options, is_model_options=True)
        for choice, tally in self.tallies.items():
            if choice.selection.is_sparse:
                tally.sparse = SparseRun(choice.selection, model.get_model_object("model_sampling"), choice.by_setting)
        transformer_options = options["transformer_options"]
        hook = self.hook.beside(transformer_options.get(HOOK))
        covered = all(isinstance(self._winner(hook, step), Choice) for step in range(steps))
        conditioning = self._conditioning(model.model, transformer_options, model.load_device)
        kept = list(preferred.kept_from(self.default.selection.backend, model.model)) if self.default else []
        self.keeps_preferences, self.coverage = bool(kept), Coverage(model.model, model.object_patches)
        try:
            with (
                TAPS,
                SOFTMAX_TAPS,
                ENCODER_HOOKS,
                ambient.standing(None),
                memory_estimate.assuming(fused=covered),
                swapped([conditioning, *kept]),
            ):
                yield
        except BaseException as failure:
            for tally in self.tallies.values():
                tally.publish(MODEL, failure)
            raise
        finally:
            self.ended = True
        bypass = self.coverage.finding()
        cost = None
        if self.clock:
            with ambient.standing(None):  # Always on would take the calls that time ComfyUI's own attention.
                cost = receipt.receipt_of(self.clock, receipt.SAMPLING, receipt.offloaded_share(model))
        for choice, tally in self.tallies.items():
            had_steps = choice in self.winners.values()
            remarks = [bypass] if bypass and had_steps else report.remarks(choice, self.winners)
            tally.publish(MODEL, None, remarks, cost if had_steps and not bypass else None)

    def _winner(self, hook: Hook, step: int) -> object:
        return hook.winner(step) or self.default

    def _step(self, options: dict[str, Any], sigma: Tensor) -> int:
        return step_of(options.get("sigmas", sigma), options.get("sample_sigmas")) if self.needs_steps else 0

    @contextlib.contextmanager
    def _pass(
        self, part: str, options: dict[str, Any], step: int, device: torch.device
    ) -> Iterator[tuple[Evaluation, Callable[[Callable[[], Any]], Any]]]:
        """The evaluation and the guard of one forward pass. Sets the override in `options`, the pass's own copy."""
        hook = self.hook.beside(options.pop(HOOK, None))
        winner = self._winner(hook, step)
        tally = self.tallies[winner] if isinstance(winner, Choice) else None
        evaluation = TimedEvaluation(tally.choice.selection, step=step) if tally else hook.evaluation(step)
        evaluation.clock = self.clock
        evaluation.part, evaluation.transformer_options, evaluation.run = part, options, self
        evaluation.yields_to_packs = bool(tally and tally.choice.by_setting)
        if tally and tally.sparse:
            evaluation.sparse = tally.sparse.begin(part, options, step)
        # Any override, even one that passes calls on, costs a model its preferred attention. Taps count without one.
        by_taps = not winner or (evaluation.yields_to_packs and self.keeps_preferences and not hook.on_top)
        if override := hook.on_top if by_taps else hook.override:
            options[HOOK] = override
        if part == MODEL:
            self.winners[step] = winner
        yield evaluation, lambda forward: tally.guarded(part, forward, device) if tally else forward()
        for each in [tally] if tally else self.tallies.values():
            each.add(evaluation)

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
        network = executor.class_obj.diffusion_model
        forward = functools.partial(executor, x, t, c_concat, c_crossattn, control, options, **conditioning)
        with self._pass(MODEL, options, self._step(options, t), x.device) as (evaluation, guarded):
            evaluation.observers = self.observers
            evaluation.has_cross_attention = not redo.caches_prefix(network)
            if evaluation.sparse:
                evaluation.sparse.take_inputs(network, x, c_crossattn, conditioning)
            states = vars(evaluation), control, options

            def guarded_within(inner: Callable[[], Any]) -> Any:
                if allocation_graph.recording():  # The guard's flags and a second pass do not belong in it.
                    return inner()
                self.guards_within = True
                return guarded(redo.repeatable(inner, *states, network=network))

            with self._covering(executor.class_obj, evaluation), evaluation.as_current(guarded_within):
                if self.guards_within:
                    return forward()
                return guarded(redo.repeatable(forward, *states, redo.cache_state(options), network=network))

    @contextlib.contextmanager
    def _covering(self, model: Any, evaluation: Evaluation) -> Iterator[None]:
        coverage, selection = self.coverage, evaluation.selection
        if coverage is None or model is not coverage.model:  # The copy on another GPU has the same patches.
            yield
            return
        with coverage.watching(evaluation):
            yield
        if selection and selection.strict and (bypass := coverage.finding()):
            raise UserError(f"{bypass} Remove that node to run on {selection.backend}, or turn strict off.")

    def _conditioning(self, model: Any, options: dict[str, Any], device: torch.device) -> Swap:
        """Some models run part of themselves on the prompt, once, before the first step."""
        prepare, thread = model.extra_conds, threading.get_ident()

        def extra_conds(*args: Any, **kwargs: Any) -> Any:
            forward = functools.partial(prepare, *args, **kwargs)
            if current.evaluation or self.ended or threading.get_ident() != thread:
                return forward()
            with self._pass(CONDITIONING, dict(options), 0, device) as (evaluation, guarded), evaluation.as_current():
                return guarded(redo.repeatable(forward, vars(evaluation)))

        return model, "extra_conds", extra_conds

    def _sample(self, executor: Any, guider: Any, *args: Any, **kwargs: Any) -> Any:
        """By now the conditionings hold the ControlNets that will run."""
        controls = [cond["control"] for conds in guider.conds.values() for cond in conds or () if cond.get("control")]
        copies = [copy for control in controls for copy in getattr(control, "multigpu_clones", {}).values()]
        distinct = {id(control): control for control in (*controls, *copies)}.values()
        with swapped(map(self._control, distinct)):
            if self.needs_steps or self.hook.on_top:
                return executor(guider, *args, **kwargs)
            counts = [counter for tally in self.tallies.values() for counter in tally.counters]
            return restart.sample(executor, guider, *args, counts=counts, **kwargs)

    def _control(self, control: Any) -> Swap:
        run = control.get_control

        def get_control(x_noisy: Tensor, t: Tensor, cond: Any, batched_number: int, transformer_options: Any) -> Any:
            if current.evaluation or self.ended:  # One ControlNet runs the one before it.
                return run(x_noisy, t, cond, batched_number, transformer_options)
            options = dict(transformer_options)
            forward = functools.partial(
                run, x_noisy, t, {**cond, "transformer_options": options}, batched_number, options
            )
            step = self._step(options, t)
            with (
                self._pass(CONTROLNET, options, step, x_noisy.device) as (evaluation, guarded),
                evaluation.as_current(),
            ):
                if evaluation.sparse:
                    network = getattr(control, "control_model", None)
                    evaluation.sparse.take_inputs(network, x_noisy, cond.get("c_crossattn"), cond)
                return guarded(redo.repeatable(forward, vars(evaluation)))

        return control, "get_control", get_control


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
