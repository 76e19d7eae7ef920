"""VAEs and text encoders: each decode or encode is one forward pass under the guard, at full precision.

ComfyUI has no override or wrappers for them. So their classes' methods are hooked while anything needs that, and each
hook looks whether its own object, or the always-on setting, has a choice.
"""

from __future__ import annotations

import copy
import functools
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import comfy.sd

from ....attention_backends.backend import FULL
from ....attention_backends.names import AUTO
from ....attention_backends.registry import BACKENDS
from ..forward_pass import redo
from ..forward_pass.evaluation import TEXT_ENCODER, VAE, Evaluation, current
from ..forward_pass.selection import Choice
from ..forward_pass.swaps import SharedSwaps, Swap, swapped
from ..interception.taps import SOFTMAX_TAPS, TAPS, vae_block_swaps
from .report import Tally

MARK = "attention_pack_choice"
VAE_METHODS = ("decode", "decode_tiled", "encode", "encode_tiled")
CLIP_METHODS = ("encode_from_tokens", "encode_from_tokens_scheduled", "generate")

default: Choice | None = None  # the always-on setting's, while that is applied


def backend_names() -> list[str]:
    return [AUTO, *(name for name, backend in BACKENDS.items() if backend.precision == FULL)]


def patch_vae(vae: Any, choice: Choice) -> Any:
    """A copy that shares the weights."""
    patched = copy.copy(vae)
    setattr(patched, MARK, _hooked(choice))
    return patched


def patch_text_encoder(clip: Any, choice: Choice) -> Any:
    """A clone, whose own clones inherit the choice."""
    patched = clip.clone()
    patched.patcher.set_attachments(MARK, _hooked(choice))
    return patched


def _hooked(choice: Choice) -> Choice:
    ENCODER_HOOKS.__enter__()
    weakref.finalize(choice, ENCODER_HOOKS.__exit__)
    return choice


def _swaps() -> Iterator[Swap]:
    for owner, names, part in ((comfy.sd.VAE, VAE_METHODS, VAE), (comfy.sd.CLIP, CLIP_METHODS, TEXT_ENCODER)):
        for name in names:
            yield owner, name, _hook(getattr(owner, name), part)


ENCODER_HOOKS = SharedSwaps(_swaps)


def _hook(method: Callable[..., Any], part: str) -> Callable[..., Any]:
    @functools.wraps(method)
    def hooked(owner: Any, *args: Any, **kwargs: Any) -> Any:
        forward = functools.partial(method, owner, *args, **kwargs)
        outer = current.evaluation
        if outer and outer.run is owner:  # One method calls another.
            return forward()
        patcher = getattr(owner, "patcher", None)  # A checkpoint without a VAE gives one that has none.
        own = getattr(owner, MARK, None) if part == VAE else patcher and patcher.get_attachment(MARK)
        if patcher and (choice := own or default):
            return _run(forward, owner, choice, part)
        if outer is None:
            return forward()
        with Evaluation().as_current():  # A ControlNet encodes its hint, and the model's backend is not for that.
            return forward()

    return hooked


def _run(forward: Callable[[], Any], owner: Any, choice: Choice, part: str) -> Any:
    nested = current.evaluation is not None  # The outer pass's guard then checks and counts the calls.
    tally, evaluation = Tally(choice), Evaluation(choice.selection)
    evaluation.part, evaluation.yields_to_packs, evaluation.run = part, choice.by_setting, owner
    blocks = vae_block_swaps(owner.first_stage_model) if part == VAE else ()
    try:
        with TAPS, SOFTMAX_TAPS, swapped(blocks), evaluation.as_current():
            result = tally.guarded(part, redo.repeatable(forward, vars(evaluation)), owner.patcher.load_device)
    except BaseException as failure:
        tally.publish(part, failure)
        raise
    if not nested:
        tally.add(evaluation)
        tally.publish(part, None)
    return result
