"""Makes a real backend misbehave while one model samples."""

import os
import sys
import threading

import torch

from comfy.patcher_extension import WrappersMP

KILLED = 77


def _raises(out):
    raise RuntimeError("a planted failure")


def _dies(out):
    os._exit(KILLED)


def _hangs(out):
    print("A backend hangs", flush=True)
    threading.Event().wait()


def _nan(out):
    """In one element, where sampled rows are unlikely to find it."""
    out = out.clone()
    out[-1, -1, out.shape[2] // 3, 5] = torch.nan
    return out


def _noise(out):
    generator = torch.Generator(out.device).manual_seed(0)
    return torch.empty_like(out).normal_(generator=generator) * out.std() + out.mean()


FAULTS = {"raises": _raises, "nan": _nan, "zeros": torch.zeros_like, "noise": _noise, "dies": _dies, "hangs": _hangs}


def loaded_backend(name):
    """ComfyUI imports the pack under a name made from its folder."""
    registry = next(module for key, module in sys.modules.items() if key.endswith(".attention_backends.registry"))
    return registry.BACKENDS[name]


def misbehaving(model, backend_name, fault, from_step=0):
    """A clone of `model`. `fault` is one of FAULTS, or a function of the right output."""
    spoil = FAULTS.get(fault, fault)

    def spoiled_run(call, tile, overflow):
        backend = loaded_backend(backend_name)
        out = spoil(type(backend).run(backend, call, tile, overflow))
        if backend.kernel and overflow is not None:  # A bundled kernel flags its own NaN.
            overflow.bitwise_or_(~out.isfinite().all())
        return out

    def predict_noise(executor, x, sigma, model_options, seed):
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
