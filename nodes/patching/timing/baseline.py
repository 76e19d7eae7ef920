"""Times ComfyUI's own attention after a run, and the backend that replaced it, on a random slice of each shape."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from ....attention_backends.adapters.bases import torch_sdpa
from ....attention_backends.auto import race
from ....attention_backends.auto.ladder import plan_for
from ....attention_backends.backend import Backend
from ....attention_backends.call import Call
from ....attention_backends.calls import pieces, timer
from ....attention_backends.notices import logger
from ....attention_backends.registry import BACKENDS
from ....kernels.configs.tile import Tile
from ..forward_pass.calls import AttentionFunction, host_for
from ..forward_pass.evaluation import HOLDING_ALL_SCORES

TIME_SHARE = 0.005  # of all runs so far, that the timing may take
REPEATS = 2  # calls in a sample. The timer makes one more.
LEAST_SAMPLES, MOST_SAMPLES = 2, 6
AGREEMENT = 1.2  # between the two shortest samples
MOST_SHAPES = 1024


class Sketch(NamedTuple):
    """A slice of a call, without its numbers."""

    function: AttentionFunction | None  # None for PyTorch's
    shapes: tuple[torch.Size, ...]
    dtype: torch.dtype
    device: torch.device
    mask: tuple[torch.Size, torch.dtype] | None
    causal: bool
    share: float  # of the call's scores
    backend: Backend | None = None  # to time in place of `function`
    hand_set: Tile | None = None


def sketch_of(call: Call, function: AttentionFunction | None) -> Sketch | None:
    if not call.pairs or call.query.shape[1] % call.key.shape[1]:
        return None
    cut = race.slice_of(call)
    if getattr(function, "__name__", "") in HOLDING_ALL_SCORES:
        cut = pieces.piece(cut, next(pieces.places(cut, torch_sdpa.MAX_SCORES)))
    shapes = tuple(tensor.shape for tensor in cut.tensors)
    mask = None if cut.mask is None else (cut.mask.shape, cut.mask.dtype)
    return Sketch(function, shapes, cut.query.dtype, cut.query.device, mask, cut.causal, cut.pairs / call.pairs)


class Baseline:
    """Remembers each shape until ComfyUI ends. A timing that overran its allowance is paid for by later runs."""

    def __init__(self) -> None:
        self.known: dict[Sketch, float | None] = {}
        self._allowance = 0.0

    def earn(self, run_seconds: float) -> None:
        self._allowance += TIME_SHARE * run_seconds

    def seconds_per_call(self, sketch: Sketch, our_seconds: float) -> float | None:
        """None while there is no time for it or the machine is too busy, or where the attention fails."""
        least_cost = LEAST_SAMPLES * (REPEATS + 1) * our_seconds * sketch.share
        if sketch not in self.known and least_cost <= self._allowance:
            if len(self.known) >= MOST_SHAPES:
                self.known.clear()
            self._allowance -= timer.seconds_per_call(lambda: self._learn(sketch), sketch.device)
        return self.known.get(sketch)

    def _learn(self, sketch: Sketch) -> None:
        try:
            call = _random_call(sketch)
            plan = plan_for(sketch.backend or _own_backend(sketch.function, call), call, sketch.hand_set)
            if seconds := _steady_seconds(lambda: plan.launch(call), sketch.device):
                self.known[sketch] = seconds / sketch.share
        except Exception:  # The user has an image, and does not lose it over a comparison.
            self.known[sketch] = None
            logger.debug("Attention Pack: attention could not be timed for the receipt", exc_info=True)


def _steady_seconds(run: Callable[[], object], device: torch.device) -> float | None:
    """One figure stands for hundreds of calls, so a library's set-up or a pause must not be in it."""
    samples: list[float] = []
    for _ in range(MOST_SAMPLES):
        samples = sorted([*samples, timer.seconds_per_call(run, device, REPEATS)])
        if len(samples) >= LEAST_SAMPLES and samples[1] <= AGREEMENT * samples[0]:
            return samples[0]
    return None


def _own_backend(function: AttentionFunction | None, call: Call) -> Backend:
    if getattr(function, "__name__", "") == "attention_flash":  # It would log a warning for each call that it fails.
        return BACKENDS["flash_attn" if race.takes(BACKENDS["flash_attn"], call) else "sdpa"]
    return host_for(function) if function else BACKENDS["sdpa"]


def _random_call(sketch: Sketch) -> Call:
    generator = torch.Generator(sketch.device).manual_seed(0)  # The sampler's own sequence stays as it is.

    def random(batch: int, heads: int, tokens: int, size: int) -> Tensor:
        empty = torch.empty(batch, tokens, heads, size, dtype=sketch.dtype, device=sketch.device)
        return empty.normal_(generator=generator).transpose(1, 2)

    query, key, value = (random(*shape) for shape in sketch.shapes)
    mask = torch.ones(sketch.mask[0], dtype=sketch.mask[1], device=sketch.device) if sketch.mask else None
    extras = {"_inside_attn_wrapper": True, "enable_gqa": query.shape[1] != key.shape[1]}
    return Call(query, key, value, mask, sketch.causal, extras=extras)


BASELINE = Baseline()
