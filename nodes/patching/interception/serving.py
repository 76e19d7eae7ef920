"""Takes a call in ComfyUI's form or in PyTorch's to the evaluation, and gives the result back in that form.

While torch.compile traces there is no evaluation, and the call goes into the graph as one op.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ....attention_backends.call import Call
from ....attention_backends.function.shapes import as_four_dimensional
from ....attention_backends.names import HOST
from ..forward_pass import head_groups
from ..forward_pass.calls import AttentionFunction, by_heads
from ..forward_pass.evaluation import OTHER_NODE, Evaluation
from . import compiled, shortcut

ODD_FORM = "its tensors are not in one of ComfyUI's usual forms"
COMFYUI_MODULE = "comfy.ldm.modules.attention"


def serve(
    evaluation: Evaluation | None,
    function: AttentionFunction,
    spare_query: bool,
    /,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    heads: int,
    mask: Tensor | None = None,
    attn_precision: torch.dtype | None = None,
    skip_reshape: bool = False,
    skip_output_reshape: bool = False,
    **options: Any,
) -> Tensor:
    """`function` is what ComfyUI would have run, and the rest are its arguments."""
    if attn_precision is not None:
        options["attn_precision"] = attn_precision
    layout = None
    if evaluation is not None and mask is None and not spare_query and evaluation.takes_shortcuts:
        layout = shortcut.layout_of(function, q, k, v, heads, skip_reshape, options)
        known = evaluation.shortcuts.get(layout)
        if known and (out := known.take(evaluation, q, k, v, skip_output_reshape, options)) is not None:
            return out
    layouts = {"skip_reshape": skip_reshape, "skip_output_reshape": skip_output_reshape}
    if evaluation is None:
        operands = by_heads(q, k, v, heads, mask, skip_reshape)
        if operands is None:
            return function(q, k, v, heads, mask, **layouts, **options)
        out = compiled.attend_in_graph(*operands, False, function.__name__, options)
    elif evaluation.yields_to_packs and getattr(function, "__module__", None) != COMFYUI_MODULE:
        return evaluation.pass_on(OTHER_NODE, function, q, k, v, heads, mask, **layouts, **options)
    else:
        wanted = evaluation.takes_calls and not _is_next_token(evaluation, q, skip_reshape)
        operands = by_heads(q, k, v, heads, mask, skip_reshape) if wanted else None
        if operands is None:
            if wanted:
                evaluation.cannot_take(ODD_FORM)
            taker, function = evaluation.without_us(function, options)
            return evaluation.pass_on(taker, function, q, k, v, heads, mask, **layouts, **options)
        call = Call(*operands, scale=options.get("scale"), extras=options)
        out = evaluation.attend(call, function, spare_query)
        if layout and layout not in evaluation.shortcuts:
            shortcut.learn(evaluation, layout, function, (q, k, v), call)
    return out if skip_output_reshape else out.transpose(1, 2).flatten(2)


def serve_containers(
    evaluation: Evaluation | None,
    function: AttentionFunction,
    own_way: tuple[str, AttentionFunction | None],
    /,
    q: Any,
    k: Any,
    v: Any,
    *args: Any,
    **options: Any,
) -> Tensor:
    """Q, K and V are in ComfyUI's containers. `own_way` is who would get those without the pack, and with what."""
    if evaluation is not None and not evaluation.takes_calls and own_way[1]:
        return evaluation.pass_on(own_way[0], own_way[1], q, k, v, *args, **options)
    if evaluation is None or evaluation.requests is None or not head_groups.is_large(q.peek()):
        return serve(evaluation, function, False, q.take(), k.take(), v.take(), *args, **options)
    q, k, v = (_alias(container.take()) for container in (q, k, v))
    out = serve(evaluation, function, head_groups.may_overwrite(q, k, v), q, k, v, *args, **options)
    del q, k, v
    # Left in a fused projection, the result would keep all of it alive.
    return out.clone() if out.untyped_storage().nbytes() > out.nbytes else out


def serve_sdpa(
    evaluation: Evaluation | None,
    sdpa: AttentionFunction,
    /,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """The arguments are those of `sdpa`, PyTorch's scaled_dot_product_attention."""
    given, keywords = (query, key, value, attn_mask, dropout_p, is_causal), {"scale": scale, "enable_gqa": enable_gqa}
    obstacle = _obstacle(query, key, value, attn_mask, dropout_p, scale)
    if evaluation is None:
        if obstacle:
            return sdpa(*given, **keywords)
    elif obstacle or not evaluation.takes_calls or _is_next_token(evaluation, query, True):
        if obstacle:
            evaluation.cannot_take(obstacle)
        return evaluation.pass_on(HOST, sdpa, *given, **keywords)

    contiguous = query.is_contiguous()
    if torch.is_autocast_enabled(query.device.type):
        query, key, value = (tensor.to(torch.get_autocast_dtype(query.device.type)) for tensor in (query, key, value))
    query, key, value, mask, leading = as_four_dimensional(query, key, value, attn_mask, enable_gqa)
    if evaluation is None:
        out = compiled.attend_in_graph(query, key, value, mask, is_causal, compiled.PYTORCH, keywords)
    else:
        out = evaluation.attend(Call(query, key, value, mask, is_causal, scale), None)
    out = out.reshape(*leading, *out.shape[2:])
    return out.contiguous() if contiguous else out  # Callers view the result as if it had the query's layout.


def serve_vae_block(evaluation: Evaluation, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """One head, as B, D and then the positions."""
    query, key, value = (tensor.flatten(2).transpose(1, 2).contiguous().unsqueeze(1) for tensor in (q, k, v))
    out = evaluation.attend(Call(query, key, value), None)
    del query, key, value
    return out.transpose(2, 3).reshape(q.shape)


def _alias(tensor: Tensor) -> Tensor:
    return tensor if tensor.requires_grad else tensor.detach()


def _is_next_token(evaluation: Evaluation, query: Tensor, split_already: bool) -> bool:
    """A language model that writes has another length at every token, and checking each would slow it down."""
    return not evaluation.is_sampling and query.shape[-2 if split_already else 1] == 1


def _obstacle(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, dropout: float, scale: float | None
) -> str | None:
    tensors = (query, key, value) if mask is None else (query, key, value, mask)
    if any(type(tensor) not in (Tensor, torch.nn.Parameter) or tensor.is_nested for tensor in tensors):
        return "its tensors are not ordinary, dense ones"
    if dropout or (torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)):
        return "it is being trained"
    if scale is not None and scale <= 0:
        return "its scale is not positive"
    return None
