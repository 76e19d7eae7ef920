"""Lets the guard read its flag a pass late, in a sampler that can be started again to the same effect.

That is one of ComfyUI's own, on a model that carries no other node's code: such code may remember the spoiled steps.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ....attention_backends.guard.late_reading import reading_late
from ....attention_backends.guard.rewind import objects_in
from ..forward_pass import redo

COMFYUI = ("comfy.", "comfy_extras.")
# The modules whose wrappers and callbacks keep nothing from one step to the next.
FORGETFUL: tuple[str, ...] = (__name__.rsplit(".", 2)[0] + ".", "latent_preview", "comfy.samplers")
CODE_IN_CONDITIONING = ("control", "hooks", "gligen")


def sample(executor: Any, guider: Any, *args: Any, counts: Any = (), **kwargs: Any) -> Any:
    """In place of `executor(guider, *args, **kwargs)`, in a SAMPLER_SAMPLE wrapper. A restart rewinds `counts`."""
    run = functools.partial(executor, guider, *args, **kwargs)
    if kwargs or not _can_restart(executor.class_obj, guider, *args[1:3]):
        return run()
    sigmas, extra_args = args[:2]
    network = guider.model_patcher.model.diffusion_model
    return reading_late(redo.repeatable(_from_same_noise(run, sigmas), extra_args, *counts, network=network))


def _can_restart(sampler: Any, guider: Any, extra_args: dict[str, Any], callback: Any) -> bool:
    model = guider.model_patcher
    core = type(guider), getattr(sampler, "sampler_function", None), model.model.diffusion_model.forward
    added = objects_in([extra_args, callback, getattr(sampler, "extra_options", None)])
    conds = (cond for group in guider.conds.values() for cond in group or ())
    return (
        all(_module(code).startswith(COMFYUI) for code in core)
        and all(_module(code).startswith(FORGETFUL) for code in added)
        and model.object_patches.keys() <= {"model_sampling"}
        and not model.injections
        and not any(cond.get(name) for cond in conds for name in CODE_IN_CONDITIONING)
    )


def _module(code: Any) -> str:
    return getattr(code, "__module__", None) or ""


def _from_same_noise(run: Callable[[], Any], sigmas: Tensor) -> Callable[[], Any]:
    """Samplers draw from PyTorch's own generators too, and some write to their schedule."""
    device, schedule = sigmas.device, sigmas.clone()
    on_cpu = torch.get_rng_state()
    on_gpu = torch.cuda.get_rng_state(device) if device.type == "cuda" else None

    def again() -> Any:
        sigmas.copy_(schedule)
        torch.set_rng_state(on_cpu)
        if on_gpu is not None:
            torch.cuda.set_rng_state(on_gpu, device)
        return run()

    return again
