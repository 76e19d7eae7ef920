"""Puts a diffusers pipeline or model on a backend, through diffusers' registry of attention backends."""

from __future__ import annotations

import functools
import weakref
from typing import Any

from diffusers import ModelMixin
from diffusers.models import attention_dispatch
from diffusers.models.attention_dispatch import AttentionBackendName
from torch import Tensor
from torch.nn import Module

from ..system.errors import UserError
from .guarded_model import guard_passes
from .route import Redirected, Route

NAME_PREFIX = "attention_pack_"
# Each model's modules' attributes. Walking the modules would take a millisecond of every pass.
_fields: weakref.WeakKeyDictionary[Module, list[dict[str, Any]]] = weakref.WeakKeyDictionary()


def set_backend(
    target: Any,
    backend: str = "auto",
    *,
    strict: bool = False,
    max_error: float | None = None,
    density: float | None = None,
) -> None:
    """Of a pipeline, the VAE and the text encoders stay as they are: pass one by itself to change it."""
    route = Route(backend, strict, max_error, density).checked()
    processors = _processors(target)
    if not processors:
        raise UserError(f"This {type(target).__name__} holds no diffusers attention. Pass a pipeline, or its model.")
    for processor in processors:
        if hasattr(processor, "_attention_backend"):
            processor._attention_backend = _registered(route)
        else:
            processor.__class__ = _redirected(_own_class(processor), route)
    for model in _models(target):
        # A VAE's `encode` and `decode` go past its `forward`.
        for part in (model, *filter(None, (getattr(model, name, None) for name in ("encoder", "decoder")))):
            if isinstance(part, Module):
                guard_passes(part, _is_on_a_backend_and_stateless)


def reset_backend(target: Any) -> None:
    """Back to diffusers' own attention."""
    for processor in _processors(target):
        processor.__class__ = _own_class(processor)
        if hasattr(processor, "_attention_backend"):
            processor._attention_backend = None


def _models(target: Any) -> list[Any]:
    models: list[Any] = [target]
    if not isinstance(target, ModelMixin):
        models = [part for part in getattr(target, "components", {}).values() if not hasattr(part, "decode")]
    return [model for model in models if isinstance(model, ModelMixin)]


def _processors(target: Any) -> list[Any]:
    modules = (module for model in _models(target) for module in model.modules())
    return [module.processor for module in modules if getattr(module, "processor", None) is not None]


def _is_on_a_backend_and_stateless(model: Module) -> bool:
    """diffusers' caches are hooks, which remember each pass."""
    if model not in _fields:
        _fields[model] = [vars(module) for module in model.modules() if module is not model]
    parts = [vars(model), *_fields[model]]
    registries = (part["_diffusers_hook"] for part in parts if "_diffusers_hook" in part)
    if any(hook._is_stateful for registry in registries for hook in registry.hooks.values()):
        return False
    return any(_is_routed(part.get("processor") or part["_modules"].get("processor")) for part in parts)


def _is_routed(processor: Any) -> bool:
    name = getattr(processor, "_attention_backend", None) or ""
    return hasattr(processor, "_class_without_route") or name.startswith(NAME_PREFIX)


def _own_class(processor: Any) -> type:
    return getattr(processor, "_class_without_route", type(processor))


@functools.cache
def _redirected(processor_class: type, route: Route) -> type:
    """Older processors, such as those of SDXL's UNet, know no registry and call SDPA themselves."""

    @functools.wraps(processor_class.__call__)  # diffusers passes only the keywords that the signature names.
    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        with Redirected(route):
            return processor_class.__call__(self, *args, **kwargs)

    members = {"__call__": call, "_class_without_route": processor_class}
    return type(processor_class.__name__, (processor_class,), members)


@functools.cache
def _registered(route: Route) -> AttentionBackendName:
    def attend(
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        scale: float | None = None,
        enable_gqa: bool = False,
        return_lse: bool = False,
        _parallel_config: Any = None,
    ) -> Any:
        if attn_mask is not None and attn_mask.shape == (query.shape[0], key.shape[1]):
            attn_mask = attn_mask[:, None, None]  # To diffusers this is a mask of keys, and not of scores.
        arguments = query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa, return_lse
        if _parallel_config is None:
            return forward(None, *arguments)
        if attn_mask is not None and _parallel_config.context_parallel_config.ring_degree > 1:
            raise UserError(
                "diffusers' ring attention does not pass a mask along with its keys, and this model has one. "
                "Use ulysses_degree in place of ring_degree."
            )
        return attention_dispatch._templated_context_parallel_attention(
            *arguments, forward_op=forward, backward_op=_no_backward, _parallel_config=_parallel_config
        )

    def forward(
        context: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        scale: float | None = None,
        enable_gqa: bool = False,
        return_lse: bool = False,
        **_: Any,
    ) -> Any:
        """diffusers lays out tensors as B, N, H, D, and the log-sum-exp as B, N, H."""
        if attn_mask is not None and attn_mask.shape == (query.shape[0], key.shape[1]):
            attn_mask = attn_mask[:, None, None]  # one for the keys of all ranks
        tensors = (_arrived(tensor).transpose(1, 2) for tensor in (query, key, value))
        options = {"scale": scale, "enable_gqa": enable_gqa, "return_lse": return_lse}
        result = route.attend(*tensors, attn_mask, dropout_p, is_causal, **options)
        return tuple(part.transpose(1, 2) for part in result) if return_lse else result.transpose(1, 2)

    name = _new_name()
    attention_dispatch._AttentionBackendRegistry.register(name, supports_context_parallel=True)(attend)
    return name


def _arrived(tensor: Any) -> Tensor:
    """Other ranks' keys come wrapped, and perhaps still on their way. Only PyTorch's own operators wait for them."""
    return tensor.trigger_wait() if type(tensor).__name__ == "AsyncCollectiveTensor" else tensor


def _new_name() -> AttentionBackendName:
    """The registry is keyed by a closed enum, which has to gain a member."""
    text = f"{NAME_PREFIX}{len(AttentionBackendName.__members__)}"
    name = str.__new__(AttentionBackendName, text)
    name._name_, name._value_ = text.upper(), text
    AttentionBackendName._member_map_[name._name_] = AttentionBackendName._value2member_map_[text] = name
    return name


def _no_backward(*_: Any, **__: Any) -> None:
    raise UserError("The pack computes no gradients under context parallelism. To train, call reset_backend first.")
