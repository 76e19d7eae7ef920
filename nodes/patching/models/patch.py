"""Puts a selection or an observer on a clone of a model. Nothing outside that clone changes."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from comfy.patcher_extension import WrappersMP

from ..forward_pass.calls import HOOK, Observer
from ..forward_pass.selection import Choice, Selection
from ..interception.hook import Hook
from .sampling import WRAPPER_KEY, Sampling

Ending = Callable[[int], None]  # hears after each run, even a failed one, how many steps it was given


def patch_model(
    model: Any,
    selection: Selection,
    *,
    node_id: str | None = None,
    on_report: Callable[[dict[str, Any]], None] | None = None,
) -> Any:
    """On the steps that it covers, the selection wins over earlier ones. `on_report` hears what ran, after each run."""
    return _extended(model, (Choice(selection, node_id, on_report),), ())


def observe(model: Any, observer: Observer, on_end: Ending | None = None) -> Any:
    """`observer(call, proceed)` sees each attention call of the clone, and returns `proceed()`."""
    return _extended(model, (), (observer,), (on_end,) if on_end else ())


def add_default(model_options: dict[str, Any], default: Choice) -> None:
    """Give the always-on setting to one run. `model_options` are its own copy, with the model's wrappers merged in."""
    wrappers = model_options["transformer_options"].setdefault("wrappers", {}).setdefault(WrappersMP.OUTER_SAMPLE, {})
    [earlier] = wrappers.get(WRAPPER_KEY) or [_Patch(Hook())]
    wrappers[WRAPPER_KEY] = [replace(earlier, default=default)]


@dataclass(frozen=True)
class _Patch:
    """The wrapper around each sampling run. Clones inherit it, so it also carries what earlier nodes asked for."""

    hook: Hook
    observers: tuple[Observer, ...] = ()
    endings: tuple[Ending, ...] = ()
    default: Choice | None = None

    def __call__(
        self, executor: Any, noise: Any, latent_image: Any, sampler: Any, sigmas: Any, *args: Any, **kw: Any
    ) -> Any:
        steps = len(sigmas) - 1
        try:
            with Sampling(self.hook, self.observers, self.default).running(executor.class_obj, steps):
                return executor(noise, latent_image, sampler, sigmas, *args, **kw)
        finally:
            for ending in self.endings:
                ending(steps)


def _extended(
    model: Any, choices: tuple[Choice, ...], observers: tuple[Observer, ...], endings: tuple[Ending, ...] = ()
) -> Any:
    clone = model.clone()
    options = clone.model_options.setdefault("transformer_options", {})
    earlier = next(iter(clone.get_wrappers(WrappersMP.OUTER_SAMPLE, WRAPPER_KEY)), None) or _Patch(Hook())
    hook = earlier.hook.beside(options.get(HOOK)).choosing(*choices)
    options[HOOK] = hook.override
    clone.remove_wrappers_with_key(WrappersMP.OUTER_SAMPLE, WRAPPER_KEY)
    patch = _Patch(hook, earlier.observers + observers, earlier.endings + endings)
    clone.add_wrapper_with_key(WrappersMP.OUTER_SAMPLE, WRAPPER_KEY, patch)
    return clone
