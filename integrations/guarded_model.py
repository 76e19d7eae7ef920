"""Puts another library's forward passes under the guard, which repeats one whose attention went wrong."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.nn import Module

from ..attention_backends.guard import rewind
from ..attention_backends.guard.guarded_run import GuardedRun
from ..attention_backends.guard.watch import current

_runs: weakref.WeakKeyDictionary[Module, GuardedRun] = weakref.WeakKeyDictionary()  # A lock cannot be copied.


def guard_passes(model: Module, applies: Callable[[Module], bool]) -> None:
    """`applies` says, for each pass, that the model is still on a backend and keeps nothing from pass to pass.

    The calls of any other pass each wait for their own output, which is slower and as safe.
    """
    if not getattr(model.forward, "is_guarded", False):
        guarded = functools.partial(_forward, model, model.forward, applies)
        vars(functools.update_wrapper(guarded, model.forward))["is_guarded"] = True
        model.forward = guarded


def _forward(model: Module, forward: Callable[..., Any], applies: Callable[..., bool], /, *args: Any, **kw: Any) -> Any:
    if is_compiling() or current.watch or not _can_repeat(model, args, kw) or not applies(model):
        return forward(*args, **kw)
    device = next((each.device for each in (*args, *kw.values()) if isinstance(each, Tensor)), torch.device("cpu"))
    if device.type == "meta" or (device.type == "cuda" and torch.cuda.is_current_stream_capturing()):
        return forward(*args, **kw)
    if (run := _runs.get(model)) is None or run.is_careful:  # One bad pass must not slow the model for good.
        run = _runs[model] = GuardedRun()
    return run.evaluate(rewind.repeatable(functools.partial(forward, *args, **kw), *args, kw), device)


def _can_repeat(model: Module, *arguments: Any) -> bool:
    """Not with a cache of keys, which the pass has added to; nor beside other processes, which would not repeat it."""
    is_shared = torch.distributed.is_available() and torch.distributed.is_initialized()
    return not (model.training or is_shared or any(True for _ in rewind.objects_in(arguments)))
