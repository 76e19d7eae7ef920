"""The backends as an inner attention of Raylight. This runs in each of its workers.

xDiT keeps all the traffic between GPUs. Its ring takes a function for each block of keys, and gets ours.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from raylight.distributed_modules import inner_attention
from torch import Tensor

from ..attention_backends.call import Call
from ..attention_backends.dispatch import attend
from ..attention_backends.notices import log_once
from ..attention_backends.outside import describe_error
from ..attention_backends.plan import Request

NAME = "attention_pack:backend"
NO_WINDOW = (-1, -1)
Serve = Callable[[Call], Tensor]


class Processor:
    """`serve` runs one block. No pass is ever repeated: the other workers would not repeat their part."""

    supports_ring = True

    def __init__(self, serve: Serve) -> None:
        self.serve = serve

    def __deepcopy__(self, memo: Any) -> Processor:
        return self  # Some samplers make deep copies of the options that hold it.

    @torch.compiler.disable
    def __call__(
        self,
        dense: Callable[..., Any],
        query: Tensor,
        key: Tensor,
        value: Tensor,
        *,
        transformer_options: Any,
        **options: Any,
    ) -> Any:
        is_plain = tuple(options.get("window_size", NO_WINDOW)) == NO_WINDOW and not options.get("dropout_p")
        if is_plain and options.get("alibi_slopes") is None and options.get("q_descale") is None:
            in_ring = torch.distributed.get_world_size(options.get("group")) > 1
            block = functools.partial(self._block, in_ring or bool(options.get("return_attn_probs")))
            options.update(attn_type=None, attn_processor=block)
        return dense(query, key, value, **options)

    def _block(
        self,
        wants_lse: bool,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        *,
        softmax_scale: float,
        causal: bool,
        **_: Any,
    ) -> tuple[Tensor, Tensor]:
        """Tensors are B, N, H, D, and the log-sum-exp B, H, N. A ring of one merges nothing, and gets zeros for it."""
        query, key, value = (tensor.to(value.dtype).transpose(1, 2) for tensor in (query, key, value))
        lse = query.new_zeros(query.shape[:3], dtype=torch.float32)
        call, out = Call(query, key, value, None, causal, softmax_scale, lse=lse if wants_lse else None), None
        try:
            out = self.serve(call)
        except Exception as error:  # If this worker stopped, the others would wait for it.
            log_once(f"A Raylight worker runs calls on sdpa, after {describe_error(error)}.")
        if out is None:
            out = attend(Request("sdpa"), call)
        return out.transpose(1, 2), lse


def patched(model: Any, serve: Serve) -> tuple[Any, Processor]:
    """A clone of ComfyUI's model, and its processor."""
    _register()
    processor = inner_attention.create_inner_attention(NAME, serve=serve)
    return inner_attention.set_inner_attention(model, processor), processor


@contextlib.contextmanager
def forward_pass(processor: Processor, transformer_options: dict[str, Any]) -> Iterator[None]:
    """Inside, `processor` also gets the calls that a model makes without its options."""
    is_replaced = transformer_options.get(inner_attention.INNER_ATTENTION_KEY) is not processor
    with inner_attention.inner_attention_scope(None if is_replaced else processor, transformer_options):
        yield


@functools.cache
def _register() -> None:
    inner_attention.register_inner_attention(NAME)(Processor)
    own_scope = inner_attention.InnerAttentionDispatcher.scope

    # Raylight looks for the processor in a call's options. Its Wan and Flux pass none, which would close our scope.
    def scope(dispatcher: Any, processor: Any, transformer_options: Any) -> Any:
        active = inner_attention.active_inner_attention()
        if processor is None and active and isinstance(active[0], Processor):
            processor, transformer_options = active
        return own_scope(dispatcher, processor, transformer_options)

    inner_attention.InnerAttentionDispatcher.scope = scope
