"""Reaches the attention that never sees the override: calls without transformer_options, and PyTorch's SDPA.

Models import ComfyUI's attention functions by name, so replacing a name would miss them. But all those names lead to
a few wrappers, and a tap replaces the function inside each. Taps stand only during a run, and take only the calls of
a thread that has an evaluation.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from types import FunctionType
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.jit._builtins import _register_builtin

import comfy.ldm.modules.attention as comfy_attention
import comfy.ldm.modules.diffusionmodules.model as comfy_vae

from ....attention_backends import dispatch
from ....attention_backends.call import Call
from ....attention_backends.names import HOST
from ....attention_backends.plan import Request
from ..forward_pass import allocation_graph
from ..forward_pass.calls import AttentionFunction
from ..forward_pass.evaluation import Evaluation
from ..forward_pass.swaps import SharedSwaps, Swap, swapped
from . import compiled, imported_names
from .ambient import NodeEvaluation, evaluation_in_force
from .override import LAYERED, UNTAPPED
from .serving import serve, serve_containers, serve_sdpa, serve_vae_block

FAKE_MODE = torch._C._TorchDispatchModeKey.FAKE


def _swaps() -> Iterator[Swap]:
    from ....integrations import sage_functions  # It registers an op, which loading the pack must not.

    compiled.register()
    offered = [*vars(comfy_attention).values(), *comfy_attention.REGISTERED_ATTENTION_FUNCTIONS.values()]
    for wrapper in {each for each in offered if isinstance(each, FunctionType) and hasattr(each, "__wrapped__")}:
        cells = dict(zip(wrapper.__code__.co_freevars, wrapper.__closure__ or (), strict=True))
        if wrapper.__code__.co_filename == comfy_attention.__file__ and "func" in cells:
            function = cells["func"].cell_contents
            yield cells["func"], "cell_contents", _tap(function)
            if hasattr(wrapper, "container_function"):
                yield wrapper, "container_function", _container_tap(function, wrapper.container_function)
    functional = torch.nn.functional
    yield functional, "scaled_dot_product_attention", _sdpa_tap(functional.scaled_dot_product_attention)
    for module, name in imported_names.holders():
        yield module, name, _sdpa_tap(imported_names.PYTORCH_SDPA)
    yield sage_functions, "serve", _sage_tap
    yield from allocation_graph.swaps()


def _softmax_swaps() -> Iterator[Swap]:
    for owner in (torch, Tensor):  # torch.nn.functional's calls the method.
        yield owner, "softmax", _softmax_tap(owner.softmax)


TAPS, SOFTMAX_TAPS = SharedSwaps(_swaps), SharedSwaps(_softmax_swaps)


def vae_block_swaps(network: torch.nn.Module) -> Iterator[Swap]:
    """A VAE's blocks each keep the function that ComfyUI chose when they were built."""
    functions = comfy_vae.normal_attention, comfy_vae.pytorch_attention, comfy_vae.xformers_attention
    for module in network.modules():
        for name, value in list(vars(module).items()):
            if isinstance(value, FunctionType) and value in functions:
                yield module, name, _vae_block_tap(value)


def _listening() -> Evaluation | None:
    evaluation = evaluation_in_force()
    # The compiler's later stages call PyTorch's functions too, on tensors without data.
    return None if evaluation is None or evaluation.busy or torch._C._get_dispatch_mode(FAKE_MODE) else evaluation


def _needs_gradients(operands: tuple[Any, ...]) -> bool:
    return torch.is_grad_enabled() and any(operand.requires_grad for operand in operands[:3])


def _sage_tap(request: Request, call: Call) -> Tensor:
    """A call of the pack's `sageattention` keeps its backend. Within a pass, the guard counts it."""
    if (evaluation := _listening()) is None:
        return dispatch.attend(request, call)
    if isinstance(evaluation, NodeEvaluation):
        return evaluation.attend_as(request, call)
    with swapped([(evaluation, "busy", True)]):  # A fallback's call of PyTorch is not the model's.
        return dispatch.attend(request, call)


# Each tap is made once, since plans and compiled graphs are keyed by it.


@functools.cache
def _tap(function: AttentionFunction) -> AttentionFunction:
    @functools.wraps(function)
    def tap(*args: Any, **options: Any) -> Tensor:
        if LAYERED not in options:
            if is_dynamo_compiling():
                if not _needs_gradients(args):
                    return serve(None, function, False, *args, **options)
            elif evaluation := _listening():
                return serve(evaluation, function, False, *args, **options)
        return function(*args, **options)

    setattr(tap, UNTAPPED, function)
    return tap


@functools.cache
def _container_tap(function: AttentionFunction, own_way: AttentionFunction | None) -> AttentionFunction:
    def tap(q: Any, k: Any, v: Any, *args: Any, **options: Any) -> Tensor:
        if LAYERED not in options:
            if is_dynamo_compiling():
                if not _needs_gradients((q.peek(), k.peek(), v.peek())):
                    return serve_containers(None, function, (HOST, own_way), q, k, v, *args, **options)
            elif evaluation := _listening():
                return serve_containers(evaluation, function, (HOST, own_way), q, k, v, *args, **options)
        if own_way:
            return own_way(q, k, v, *args, **options)
        return function(q.take(), k.take(), v.take(), *args, **options)

    return tap


@functools.cache
def _sdpa_tap(sdpa: AttentionFunction) -> AttentionFunction:
    def scaled_dot_product_attention(*args: Any, **options: Any) -> Tensor:
        if is_dynamo_compiling():
            return serve_sdpa(None, sdpa, *args, **options)
        evaluation = _listening()
        return serve_sdpa(evaluation, sdpa, *args, **options) if evaluation else sdpa(*args, **options)

    _register_builtin(scaled_dot_product_attention, "aten::scaled_dot_product_attention")  # for torch.jit.script
    return scaled_dot_product_attention


@functools.cache
def _softmax_tap(original: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Attention that is written out by hand cannot be taken over, but its softmax gives it away."""

    def softmax(input: Tensor, *args: Any, **options: Any) -> Tensor:
        if not is_dynamo_compiling() and (evaluation := _listening()):
            dimension = args[0] if args else options.get("dim")
            if input.ndim > 2 and dimension in (-1, input.ndim - 1) and input.shape[-2] > 1:
                evaluation.cannot_take("it is written out as matrix products and a softmax")
                evaluation.count(HOST)
        return original(input, *args, **options)

    return softmax


@functools.cache
def _vae_block_tap(function: AttentionFunction) -> AttentionFunction:
    def tap(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        evaluation = None if is_dynamo_compiling() else _listening()
        return serve_vae_block(evaluation, q, k, v) if evaluation and evaluation.requests else function(q, k, v)

    return tap
