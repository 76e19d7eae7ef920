"""Sparse attention over a sampling run: which steps stay dense, which tokens stay exact, and what the user is told."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Hashable, Mapping
from typing import Any

from ...attention_backends.call import Call
from ...attention_backends.sparse_memory import Exact, Lesson, Memory, Place, Summary
from ...kernels.sparse import Spans

DENSE_SHARE = 0.2  # of the steps, rounded up. They settle what the clip shows.
# Groupings last for this share of the steps. On the test bed, renewing them twice as often gains nothing.
PERIOD_SHARE, LONGEST_PERIOD = 0.4, 8
LAYOUT = "minimax_h3_layout"
HINTS = (LAYOUT, "img_slice", "reference_image_num_tokens", "grid_sizes")  # in transformer_options


def dense_steps_of(steps: int) -> int:
    return math.ceil(round(steps * DENSE_SHARE, 6))


class SparseRun:
    def __init__(self, steps: int, dense_steps: int | None) -> None:
        self.dense_steps = dense_steps_of(steps) if dense_steps is None else dense_steps
        self.period = min(max(math.ceil(steps * PERIOD_SHARE), 1), LONGEST_PERIOD)
        self.memory = Memory()
        self._passes: Counter[Hashable] = Counter()
        self._hints: dict[Hashable, dict[str, Any]] = {}

    def begin(self, part: str, options: Mapping[str, Any], step: int) -> SparsePass:
        """A context window is known by its frames. Other passes for one conditioning, as of tiles, by their turn."""
        conditioning = part, tuple(options.get("uuids", ()))
        tokens = conditioning, tuple(getattr(options.get("context_window"), "index_list", ()))
        self._passes[tokens, step] += 1
        identity, hints = (tokens, self._passes[tokens, step]), self._hints.setdefault(conditioning, {})
        return SparsePass(self.memory, identity, range(step, step + self.period), step < self.dense_steps, hints)

    def describe(self, summary: Summary) -> str:
        text = f"sparse_triton computed {summary.density:.0%} of the attention exactly"
        if summary.mean_error is not None:
            text += (
                f". Measured error: {summary.mean_error:.3f} on average, {summary.worst_error:.3f} in the worst head"
            )
        if summary.dense_share:
            text += f". {summary.dense_share:.0%} of the heads needed nearly all of it, and ran dense"
        first = {0: "", 1: " The first step ran dense."}.get(self.dense_steps)
        return f"{text}." + (f" The first {self.dense_steps} steps ran dense." if first is None else first)


class SparsePass:
    def __init__(self, memory: Memory, identity: Hashable, steps: range, is_dense: bool, hints: dict[str, Any]) -> None:
        self.is_dense = is_dense
        self.hints = hints  # They outlast the pass, since Flux tells its layout only to its later blocks.
        self._memory = memory
        self._identity = identity
        self._steps = steps

    def take_hints(self, call: Call) -> Mapping[str, Any]:
        options = (call.extras or {}).get("transformer_options") or {}
        self.hints.update({name: options[name] for name in HINTS if name in options})
        return options

    def place(self, call: Call, position: Hashable, lessons: dict[Hashable, Lesson]) -> Place:
        options = self.take_hints(call)
        exact = exact_tokens(self.hints, call.query.shape[2], call.key.shape[2])
        shapes = call.query.shape, call.key.shape
        key = self._identity, position, options.get("block_index"), shapes, call.query.device, exact
        return Place(call, exact, self._memory, key, self._steps, lessons)


def exact_tokens(hints: Mapping[str, Any], queries: int, keys: int) -> Exact:
    """Prompt, reference and audio keys; and prompt and audio queries, of which each one counts."""
    layout = hints.get(LAYOUT)
    if layout is not None and layout.seq_len == queries == keys:
        conditions = [(start, end) for start, end, kind in layout.segments if kind != "video"]
        spoken = [(start, end) for start, end, kind in layout.segments if kind in ("text", "audio")]
        return Exact(_merged(conditions, keys), _merged(spoken, queries))
    prompt, joint = hints.get("img_slice", (0, keys))
    if joint != keys:
        return Exact()
    references = sum(hints.get("reference_image_num_tokens", ()))
    spans = [(0, prompt), (keys - references, keys)]
    # Wan's variants put their reference frames on either side of the video's grid, and do not say which.
    if "grid_sizes" in hints and (others := keys - math.prod(hints["grid_sizes"])) > 0:
        spans += [(0, others), (keys - others, keys)]
    return Exact(_merged(spans, keys), _merged([(0, prompt)], queries) if queries == keys else ())


def _merged(spans: list[tuple[int, int]], count: int) -> Spans:
    merged: list[tuple[int, int]] = []
    for start, end in sorted((max(start, 0), min(end, count)) for start, end in spans):
        if merged and start <= merged[-1][1]:
            merged[-1] = merged[-1][0], max(merged[-1][1], end)
        elif start < end:
            merged.append((start, end))
    return tuple(merged)
