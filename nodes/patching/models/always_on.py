"""Gives a backend to every model, VAE, text encoder and other network that no node has chosen one for."""

from __future__ import annotations

import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterator
from typing import Any

import nodes

import comfy.model_management
import comfy.sampler_helpers
from comfy_execution.caching import CacheKeySetInputSignature
from comfy_execution.graph_utils import is_link

from ..forward_pass import allocation_graph
from ..forward_pass.selection import Choice, Selection
from ..forward_pass.swaps import swapped
from ..interception import ambient
from ..interception.taps import TAPS
from ..timing import receipt
from . import encoders
from .patch import add_default
from .report import Tally

NETWORK_TYPES = {"MODEL", "CLIP", "VAE", "GUIDER", "CONTROL_NET"}
DATA_TYPES = {"IMAGE", "MASK", "LATENT", "CONDITIONING", "AUDIO", "VIDEO", "STRING", "INT", "FLOAT", "BOOLEAN"}

_suspended = contextvars.ContextVar("suspended", default=False)


@contextlib.contextmanager
def applied(backend: str) -> Iterator[None]:
    """Afterwards nothing of it is left in ComfyUI."""
    for_models = Choice(Selection(backend), by_setting=True)
    for_encoders = Choice(Selection(_exact(backend)), by_setting=True)
    helpers, keys = comfy.sampler_helpers, CacheKeySetInputSignature
    swaps = [
        (helpers, "prepare_model_patcher", _adding_default(helpers.prepare_model_patcher, for_models)),
        (keys, "get_immediate_node_signature", _naming_backend(keys.get_immediate_node_signature, backend)),
        (encoders, "default", for_encoders),
    ]
    with encoders.ENCODER_HOOKS, swapped(swaps):
        yield


@contextlib.contextmanager
def around_node(name: str, backend: str) -> Iterator[None]:
    """Takes the attention that a node runs outside ComfyUI's samplers, VAEs and text encoders."""
    evaluation = ambient.NodeEvaluation(backend, _exact(backend))
    tally = Tally(Choice(Selection(backend), by_setting=True))
    try:
        with TAPS, ambient.standing(evaluation):
            yield
    except BaseException as failure:
        if evaluation.counts:
            tally.add(evaluation)
            tally.publish(name, failure)
        raise
    finally:
        allocation_graph.forget()
    if evaluation.counts and evaluation.clock:
        tally.add(evaluation)
        tally.publish(name, None, receipt=receipt.receipt_of(evaluation.clock, receipt.NODE_WORK))


def _exact(backend: str) -> str:
    return backend if backend in encoders.backend_names() else "auto"


def is_suspended() -> bool:
    return _suspended.get()


@contextlib.contextmanager
def suspended() -> Iterator[None]:
    """Samplers in here run as if the setting were off."""
    token = _suspended.set(True)
    try:
        with ambient.standing(None):
            yield
    finally:
        _suspended.reset(token)


def _adding_default(prepare: Callable[..., Any], choice: Choice) -> Callable[..., Any]:
    """Every sampler calls `prepare` on its own copy of the options, just before it reads their wrappers."""

    @functools.wraps(prepare)
    def prepare_model_patcher(model: Any, conds: Any, model_options: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        result = prepare(model, conds, model_options, *args, **kwargs)
        # Training repeats each block during the backward pass, where it would get other attention.
        if not comfy.model_management.in_training and not _suspended.get():
            add_default(model_options, choice)
        return result

    return prepare_model_patcher


def _naming_backend(signature_of: Callable[..., Any], backend: str) -> Callable[..., Any]:
    """Makes the backend part of what ComfyUI caches a result under. Loaded and patched models stay cached."""

    @functools.wraps(signature_of)
    async def get_immediate_node_signature(keys: Any, prompt: Any, node_id: str, *args: Any, **kwargs: Any) -> Any:
        signature = await signature_of(keys, prompt, node_id, *args, **kwargs)
        return [*signature, ("attention_pack", backend)] if _may_run_a_network(prompt, node_id) else signature

    return get_immediate_node_signature


def _may_run_a_network(prompt: Any, node_id: str) -> bool:
    """Other packs pass models along under types of their own, so anything but plain data may hold one."""
    outputs = _output_types(prompt, node_id)
    if not prompt.has_node(node_id) or (outputs and NETWORK_TYPES.issuperset(outputs)):
        return False
    links = filter(is_link, prompt.get_node(node_id)["inputs"].values())
    return not all(DATA_TYPES.issuperset(_output_types(prompt, source)[int(slot) :][:1]) for source, slot in links)


def _output_types(prompt: Any, node_id: str) -> list[str]:
    if not prompt.has_node(node_id):
        return []
    node_class = nodes.NODE_CLASS_MAPPINGS[prompt.get_node(node_id)["class_type"]]
    return [f"{kind}" for kind in getattr(node_class, "RETURN_TYPES", ())]
