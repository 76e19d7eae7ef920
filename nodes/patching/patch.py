"""Puts a selection or an observer on a clone of a model. Nothing outside that clone changes."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from comfy.patcher_extension import WrappersMP

from .calls import Observer
from .hook import Hook
from .override import HOOK
from .sampling import WRAPPER_KEY, Sampling
from .selection import Choice, Selection


def patch_model(
    model: Any,
    selection: Selection,
    *,
    node_id: str | None = None,
    on_report: Callable[[dict[str, Any]], None] | None = None,
) -> Any:
    """On the steps that it covers, the selection wins over earlier ones. `on_report` hears what ran, after each run."""
    return _extended(model, (Choice(selection, node_id, on_report),), ())


def observe(model: Any, observer: Observer) -> Any:
    """`observer(call, proceed)` sees each attention call of the clone, and returns `proceed()`."""
    return _extended(model, (), (observer,))


@dataclass(frozen=True)
class _Patch:
    """The wrapper around each sampling run. Clones inherit it, so it also carries what earlier nodes asked for."""

    hook: Hook
    observers: tuple[Observer, ...] = ()

    def __call__(self, executor: Any, *args: Any, **kwargs: Any) -> Any:
        with Sampling(self.hook, self.observers).running(executor.class_obj.model_options):
            return executor(*args, **kwargs)


def _extended(model: Any, choices: tuple[Choice, ...], observers: tuple[Observer, ...]) -> Any:
    clone = model.clone()
    options = clone.model_options.setdefault("transformer_options", {})
    earlier = next(iter(clone.get_wrappers(WrappersMP.OUTER_SAMPLE, WRAPPER_KEY)), None) or _Patch(Hook())
    hook = earlier.hook.beside(options.get(HOOK)).choosing(*choices)
    options[HOOK] = hook.override
    clone.remove_wrappers_with_key(WrappersMP.OUTER_SAMPLE, WRAPPER_KEY)
    clone.add_wrapper_with_key(WrappersMP.OUTER_SAMPLE, WRAPPER_KEY, _Patch(hook, earlier.observers + observers))
    return clone
