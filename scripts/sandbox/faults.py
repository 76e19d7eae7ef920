"""Makes a real backend misbehave while one model samples."""

import os
import sys
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from comfy.patcher_extension import WrappersMP

KILLED = 77


def _raises(out: Tensor) -> None:
    raise RuntimeError("a planted failure")


def _dies(out: Tensor) -> None:
    os._exit(KILLED)


def _hangs(out: Tensor) -> None:
    print("A backend hangs", flush=True)
    threading.Event().wait()


def _nan(out: Tensor) -> Tensor:
    """In one element, where sampled rows are unlikely to find it."""
    out = out.clone()
    out[-1, -1, out.shape[2] // 3, 5] = torch.nan
    return out


def _noise(out: Tensor) -> Tensor:
    generator = torch.Generator(out.device).manual_seed(0)
    return torch.empty_like(out).normal_(generator=generator) * out.std() + out.mean()


FAULTS = {"raises": _raises, "nan": _nan, "zeros": torch.zeros_like, "noise": _noise, "dies": _dies, "hangs": _hangs}


def loaded_backend(name: str) -> Any:
    """ComfyUI imports the pack under a name made from its folder."""
    registry = next(module for key, module in sys.modules.items() if key.endswith(".attention_backends.registry"))
    return registry.BACKENDS[name]


def misbehaving(model: Any, backend_name: str, fault: str | Callable[[Tensor], Any], from_step: int = 0) -> Any:
    """A clone of `model`. `fault` is one of FAULTS, or a function of the right output."""
    spoil: Any = FAULTS[fault] if isinstance(fault, str) else fault

    def spoiled_run(call: Any, tile: Any, overflow: Tensor | None) -> Any:
        backend = loaded_backend(backend_name)
        out = spoil(type(backend).run(backend, call, tile, overflow))
        if backend.kernel and overflow is not None:  # A bundled kernel flags its own NaN.
            overflow.bitwise_or_(~out.isfinite().all())
        return out

    def predict_noise(executor: Any, x: Tensor, sigma: Tensor, model_options: dict, seed: int) -> Tensor:
        if sigma[0] > model_options["transformer_options"]["sample_sigmas"][from_step]:
            return executor(x, sigma, model_options, seed)
        backend = loaded_backend(backend_name)
        backend.run = spoiled_run
        try:
            return executor(x, sigma, model_options, seed)
        finally:
            del backend.run

    clone = model.clone()
    clone.add_wrapper(WrappersMP.PREDICT_NOISE, predict_noise)
    return clone
