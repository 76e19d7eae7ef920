"""Which tokens sparse attention leaves exact: those of the prompt, of references and of sound."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from .....attention_backends.state.sparse_memory import Exact
from .....kernels.sparse import Spans
from ..redo import caches_prefix

LAYOUT = "minimax_h3_layout"
TOLD = (LAYOUT, "img_slice", "reference_image_num_tokens", "grid_sizes")  # by models, in transformer_options
QWEN_IMAGE, Z_IMAGE = "QwenImageTransformer2DModel", "NextDiT"  # They do not tell where their prompt lies.


def is_a(network: Any, name: str) -> bool:
    uncompiled = getattr(network, "_orig_mod", network)
    return any(kind.__name__ == name for kind in type(uncompiled).__mro__)


def hints_from(network: Any, x: Tensor, context: Any, conditioning: Mapping[str, Any]) -> dict[str, Any]:
    """What a pass's inputs say of its tokens."""
    hints: dict[str, Any] = {"prompt_leads": is_a(network, QWEN_IMAGE), "has_prefix": caches_prefix(network)}
    multiple = getattr(network, "pad_tokens_multiple", None) or 1

    def padded(tokens: int) -> int:
        return tokens + -tokens % multiple

    if isinstance(context, Tensor):
        hints["prompt"] = sum(padded(each.shape[1]) for each in (context, *conditioning.get("ref_contexts", ())))
    if is_a(network, Z_IMAGE):
        hints["last_image"] = padded(math.prod(-(-side // network.patch_size) for side in x.shape[2:]))
    if "minimax_payload" in conditioning:  # Older ComfyUIs keep H3's layout only here.
        hints[LAYOUT] = conditioning["minimax_payload"].get("layout")
    return hints


def exact_tokens(hints: Mapping[str, Any], queries: int, keys: int) -> Exact:
    """Prompt, reference and audio keys; and prompt and audio queries, of which each one counts."""
    layout = hints.get(LAYOUT)
    if layout is not None and layout.seq_len == queries == keys:
        conditions = [(start, end) for start, end, kind in layout.segments if kind != "video"]
        spoken = [(start, end) for start, end, kind in layout.segments if kind in ("text", "audio")]
        return Exact(_merged(conditions, keys), _merged(spoken, queries))
    if keys <= hints.get("prompt", 0):  # Some models refine the prompt on its own first.
        return Exact(((0, keys),))
    lead, joint = hints.get("img_slice", (_leading_keys(hints, queries, keys), keys))
    if joint != keys:
        return Exact()
    references = sum(hints.get("reference_image_num_tokens", ()))
    spans = [(0, lead), (keys - references, keys)]
    # Wan's variants put their reference frames on either side of the video's grid, and do not say which.
    if "grid_sizes" in hints and (others := keys - math.prod(hints["grid_sizes"])) > 0:
        spans += [(0, others), (keys - others, keys)]
    prompt = lead if "img_slice" in hints else min(lead, hints.get("prompt", 0))
    return Exact(_merged(spans, keys), _merged([(0, prompt)], queries) if queries == keys else ())


def _leading_keys(hints: Mapping[str, Any], queries: int, keys: int) -> int:
    """Those that come before the image's own."""
    if hints.get("has_prefix"):
        return keys - queries
    if hints.get("prompt_leads"):
        return hints.get("prompt", 0)
    return keys - hints.get("last_image", keys)


def _merged(spans: list[tuple[int, int]], count: int) -> Spans:
    merged: list[tuple[int, int]] = []
    for start, end in sorted((max(start, 0), min(end, count)) for start, end in spans):
        if merged and start <= merged[-1][1]:
            merged[-1] = merged[-1][0], max(merged[-1][1], end)
        elif start < end:
            merged.append((start, end))
    return tuple(merged)
