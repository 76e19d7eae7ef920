"""Sparse attention over a sampling run: its dense steps, how long a grouping lasts, and what the user is told."""

from __future__ import annotations

import bisect
from collections import Counter, defaultdict
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from .....attention_backends.call import Call
from .....attention_backends.state.sparse_memory import CallSite, Lesson, Memory, Summary
from ..selection import Selection
from .exact_tokens import QWEN_IMAGE, TOLD, exact_tokens, hints_from, is_a
from .latent_tiles import LatentTiles

# These are percent of the model's whole schedule, so they mean the same however samplers share it.
DENSE_PERCENT = 20  # The noisiest steps settle what the clip shows.
PERIOD_PERCENT = 40  # Groupings last so long. On the test bed, renewing them twice as often gains nothing.
LONGEST_PERIOD = 8  # steps
STILL_IMAGE = "sparse_triton ran dense, since this is no video. To make a still image sparse, choose it in a selector."


def progress_of(model_sampling: Any, sigmas: Tensor) -> list[int]:
    """How far the noise has fallen at the start of each step, in whole percent of the model's schedule."""
    edges = [-float(model_sampling.percent_to_sigma((percent + 0.5) / 100)) for percent in range(100)]
    return [bisect.bisect(edges, -sigma) for sigma in sigmas.tolist()[:-1]]


def dense_steps_of(model_sampling: Any, sigmas: Tensor) -> int:
    return sum(percent < DENSE_PERCENT for percent in progress_of(model_sampling, sigmas))


class SparseRun:
    def __init__(self, selection: Selection, model_sampling: Any, videos_only: bool = False) -> None:
        self.selection = selection
        self.videos_only = videos_only
        self.saw_still_image = False
        self.memory = Memory()
        self._model_sampling = model_sampling
        self._progress: list[int] = []
        self._was_dense: dict[int, bool] = {}  # by step
        self._tiles: defaultdict[Hashable, LatentTiles] = defaultdict(LatentTiles)
        self._passes: Counter[Hashable] = Counter()
        self._hints: dict[Hashable, dict[str, Any]] = {}

    def begin(self, part: str, options: Mapping[str, Any], step: int) -> SparsePass:
        """A pass is known by its conditioning, and by its frames if it is a context window's."""
        conditioning = part, tuple(options.get("uuids", ()))
        identity = conditioning, tuple(getattr(options.get("context_window"), "index_list", ()))
        hints = self._hints.setdefault(conditioning, {})
        if (schedule := options.get("sample_sigmas")) is None:  # before the first step, on the prompt alone
            return SparsePass(self, identity, range(0), True, hints)
        if len(self._progress) != len(schedule) - 1:
            self._progress = progress_of(self._model_sampling, schedule)
        now, *later = self._progress[step : step + LONGEST_PERIOD] or [0]
        period = 1 + sum(abs(percent - now) < PERIOD_PERCENT for percent in later)
        dense_steps = self.selection.dense_steps
        self._was_dense[step] = now < DENSE_PERCENT if dense_steps is None else step < dense_steps
        return SparsePass(self, identity, range(step, step + period), self._was_dense[step], hints)

    def tell_apart(self, identity: Hashable, x: Tensor, step: int) -> Hashable:
        """Tiles by what they hold. Passes over the very same tokens, as some guidance makes them, by their turn."""
        tile = identity, self._tiles[identity, x.shape].number_of(x, step)
        self._passes[tile, x.shape, step] += 1
        return tile, self._passes[tile, x.shape, step]

    def report(self) -> dict[str, Any] | None:
        """Waits for the GPU. None if only the calls' own shapes kept them dense, which a note says."""
        if summary := self.memory.summary():
            return {**summary._asdict(), "text": self._describe(summary)}
        if self.saw_still_image or (self._was_dense and all(self._was_dense.values())):
            text = STILL_IMAGE if self.saw_still_image else self._why_all_dense()
            return {**Summary(1.0, 0.0, None, None)._asdict(), "text": text}
        return None

    def _describe(self, summary: Summary) -> str:
        sentences = [
            f"sparse_triton computed {summary.density:.0%} of the attention exactly.",
            f"Measured error: {summary.mean_error:.3f} on average, {summary.worst_error:.3f} in the worst head.",
        ]
        if self.selection.density is not None:
            sentences.append("density is set, so max_error did not apply.")
        if summary.dense_share:
            share = f"{summary.dense_share:.0%}" if summary.dense_share >= 0.01 else "Under 1%"
            sentences.append(f"{share} of the heads needed nearly all of it, and ran dense.")
        if dense := sum(self._was_dense.values()):
            end = "first" if self._was_dense[min(self._was_dense)] else "last"  # Unsampling ends in noise.
            sentences.append(f"The {end} {'step' if dense == 1 else f'{dense} steps'} ran dense.")
        return " ".join(sentences)

    def _why_all_dense(self) -> str:
        if self.selection.dense_steps is not None:
            return f"Every step ran dense, since dense_steps is {self.selection.dense_steps}. Lower it to gain speed."
        return "Every step ran dense, since the noise was still high. To change that, set dense_steps in a selector."


@dataclass
class SparsePass:
    run: SparseRun
    identity: Hashable
    steps: range  # from this one on, those that a new grouping serves
    is_dense: bool
    hints: dict[str, Any]  # They outlast the pass, since Flux tells its layout only to its later blocks.

    def take_inputs(self, network: Any, x: Tensor, context: Any, conditioning: Mapping[str, Any]) -> None:
        self.hints.update(hints_from(network, x, context, conditioning))
        has_frames = any(len(shape) == 5 and shape[2] > 1 for shape in conditioning.get("latent_shapes") or [x.shape])
        if self.run.videos_only and (not has_frames or is_a(network, QWEN_IMAGE)):  # Its frames are an image's layers.
            self.is_dense = self.run.saw_still_image = True
        if not self.is_dense:
            self.identity = self.run.tell_apart(self.identity, x, self.steps.start)

    def take_hints(self, call: Call) -> Mapping[str, Any]:
        options = (call.extras or {}).get("transformer_options") or {}
        self.hints.update({name: options[name] for name in TOLD if name in options})
        return options

    def place(self, call: Call, position: Hashable, lessons: dict[Hashable, Lesson]) -> CallSite:
        options = self.take_hints(call)
        exact = exact_tokens(self.hints, call.query.shape[2], call.key.shape[2])
        shapes = call.query.shape, call.key.shape
        key = self.identity, position, options.get("block_index"), shapes, call.query.device, exact
        return CallSite(call, exact, self.run.memory, key, self.steps, lessons)
