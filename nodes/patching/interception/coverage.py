"""Notices attention that passes the pack by altogether, as a kernel in a block's own `forward` does."""

from __future__ import annotations

import contextlib
import functools
import re
from collections.abc import Callable, Iterator
from typing import Any

from torch.nn import Module, ModuleList

from ..forward_pass.evaluation import OTHER_NODE, Evaluation, current
from ..forward_pass.swaps import Swap, swapped

ATTENTION_CLASS = re.compile(r"(Attention|Attn)(?!Block|Layer)")


class Coverage:
    """Of one sampling run. `patches` are the ModelPatcher's object patches."""

    def __init__(self, model: Module, patches: dict[str, Any]) -> None:
        self.model = model
        self._forwards = {path: patch for path, patch in patches.items() if path.endswith(".forward")}
        self._silent: dict[str, bool] = {}  # by patch: whether it has yet to make a call that the pack saw
        self._first_pass: tuple[int, int] | None = None  # its calls, and the blocks that have attention

    @contextlib.contextmanager
    def watching(self, evaluation: Evaluation) -> Iterator[None]:
        """Around a pass of the model. Only the first is judged by its count, since caches skip blocks of later ones."""
        with swapped(self._listening()):
            yield
        if self._first_pass is None:
            self._first_pass = _seen(evaluation), _blocks_with_attention(self.model.get_submodule("diffusion_model"))

    def finding(self) -> str | None:
        if silent := [path for path, is_silent in self._silent.items() if is_silent]:
            patches = self._described(silent)
            return f"{_layers(len(silent))} on another node's kernel, and not on the backend: {patches}."
        calls, blocks = self._first_pass or (0, 0)
        if 2 * calls >= blocks:
            return None
        cause = f"Another node has replaced {self._described(list(self._forwards))}." if self._forwards else ""
        return (
            f"Most of this model's attention never reached the backend (blocks: {blocks}, calls in a step: {calls}). "
            f"{cause or 'Its loader, or another node, brings a kernel of its own.'}"
        )

    @functools.cached_property
    def _patched_attention(self) -> dict[str, Module]:
        """In a compiled model a listener would be compiled too, so there the count alone tells."""
        modules = dict(self.model.named_modules()) if self._forwards else {}
        if any("_orig_mod" in name for name in modules):
            return {}
        owners = {path: modules.get(path.removesuffix(".forward")) for path in self._forwards}
        return {path: owner for path, owner in owners.items() if owner is not None and _is_attention(owner)}

    def _listening(self) -> Iterator[Swap]:
        for path, module in self._patched_attention.items():
            yield module, "forward", functools.partial(self._listen, path, module.forward)

    def _listen(self, path: str, forward: Callable[..., Any], /, *args: Any, **options: Any) -> Any:
        if (evaluation := current.evaluation) is None:
            return forward(*args, **options)
        before = _seen(evaluation)
        out = forward(*args, **options)
        self._silent[path] = self._silent.get(path, True) and _seen(evaluation) == before
        if self._silent[path]:
            evaluation.count(OTHER_NODE)
        return out

    def _described(self, paths: list[str]) -> str:
        kinds = (f"{re.sub(r'[.][0-9]+', '.*', path)} (by {_author(self._forwards[path])})" for path in paths)
        return ", ".join(dict.fromkeys(kinds))


def _seen(evaluation: Evaluation) -> int:
    return evaluation.calls + sum(count for count in evaluation.counts.values() if count > 0)


def _layers(count: int) -> str:
    return "1 attention layer ran" if count == 1 else f"{count} attention layers ran"


def _is_attention(module: Module) -> bool:
    return ATTENTION_CLASS.search(type(module).__name__) is not None


def _blocks_with_attention(network: Module) -> int:
    """In its longest stack, since a model may have others that a step does not run."""
    stacks = (module for module in network.modules() if isinstance(module, ModuleList))
    return max((sum(any(map(_is_attention, block.modules())) for block in stack) for stack in stacks), default=0)


def _author(patch: Any) -> str:
    function = patch.func if isinstance(patch, functools.partial) else patch
    return f"{_short_name(getattr(function, '__module__', None) or '')}.{getattr(function, '__name__', 'forward')}"


def _short_name(module_name: str) -> str:
    """ComfyUI names a custom node's module by its whole path, which holds the user's name."""
    return re.split(r"[\\/]", module_name)[-1]
