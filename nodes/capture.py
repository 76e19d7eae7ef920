"""The capture node."""

from __future__ import annotations

import logging
import re
from collections.abc import Callable, Container
from pathlib import Path
from typing import Any

from torch import Tensor

from comfy_api.latest import io

from ..attention_backends.call import Call
from ..system.errors import UserError
from . import capture_files
from .capture_files import MEGABYTE, SUBFOLDER
from .patching.calls import ObservedCall
from .patching.patch import observe
from .patching.selection import LAST_STEP
from .schema import CATEGORY

DISTINCT = "distinct"
MAX_LIST_LENGTH = 1000

log = logging.getLogger(__name__)


class AttentionPackCapture(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="AttentionPackCapture",
            display_name="Attention Capture",
            category=CATEGORY,
            description="Saves the real Q, K, V and mask of chosen attention calls, for the benchmark, the tuner "
            "or a bug report. Sampling is not changed.",
            inputs=[
                io.Model.Input("model", tooltip="The model to watch, with or without a selector."),
                io.String.Input("name", default="capture", tooltip=f"The folder to save in, under output/{SUBFOLDER}."),
                io.String.Input("steps", default="0", tooltip="Sampling steps, counted from 0: 0, 4-6 or all."),
                io.String.Input(
                    "calls",
                    default=DISTINCT,
                    tooltip="Attention calls of each such step, counted from 0: 0, 10-12 or all. "
                    "distinct takes the first call of each shape.",
                ),
                io.Int.Input(
                    "max_megabytes",
                    default=512,
                    min=1,
                    max=65_536,
                    tooltip="The most that the folder may hold, earlier runs included. "
                    "A call that does not fit is saved with fewer heads.",
                ),
            ],
            outputs=[io.Model.Output(tooltip="The watched model. Calls are saved while it samples.")],
        )

    @classmethod
    def execute(cls, model: Any, name: str, steps: str, calls: str, max_megabytes: int) -> io.NodeOutput:
        folder = capture_files.folder_for(name.strip())
        chosen_calls = None if calls.strip().lower() == DISTINCT else Numbers("calls", calls)
        recorder = Recorder(folder, Numbers("steps", steps), chosen_calls, max_megabytes * MEGABYTE)
        return io.NodeOutput(observe(model, recorder), ui={"text": [f"Saves to output/{SUBFOLDER}/{folder.name}"]})


class Numbers:
    """A typed list such as "0, 4-6", or "all"."""

    def __init__(self, what: str, text: str) -> None:
        tidy = re.sub(r" ?[-–] ?", "-", " ".join(text[:MAX_LIST_LENGTH].lower().split()))
        words = [f"0-{LAST_STEP}" if word == "all" else word for word in re.findall(r"[^ ,;]+", tidy)]
        matches = [re.fullmatch(r"([0-9]{1,6})(?:-([0-9]{1,6}))?", word) for word in words]
        self._ranges = [range(int(each[1]), int(each[2] or each[1]) + 1) if each else range(0) for each in matches]
        if not self._ranges or not all(self._ranges) or len(text) > MAX_LIST_LENGTH:
            raise UserError(f"{what} is {text[:80]!r}. Give numbers from 0 and rising ranges, like 0, 4-6; or all.")

    def __contains__(self, number: object) -> bool:
        return any(number in each for each in self._ranges)


class Recorder:
    """An observer that saves the chosen calls. With `calls` None, those are the first of each shape in a step."""

    def __init__(self, folder: Path, steps: Container[int], calls: Container[int] | None, cap_bytes: int) -> None:
        self._folder, self._steps, self._calls, self._cap_bytes = folder, steps, calls, cap_bytes
        self._run: object = None
        self._seen: set[object] = set()
        self._warned = False

    def __call__(self, call: ObservedCall, proceed: Callable[[], Tensor]) -> Tensor:
        if call.run is not self._run:
            self._run, self._seen, self._warned = call.run, set(), False
        if call.step in self._steps and (self._calls is None or call.index in self._calls):
            # A step may evaluate the model several times, and the first stands for them all.
            identity = (call.query.shape, call.key.shape, call.mask is None) if self._calls is None else call.index
            if (call.step, identity) not in self._seen:
                self._seen.add((call.step, identity))
                self._save(call)
        return proceed()

    def _save(self, call: ObservedCall) -> None:
        inputs = Call(call.query, call.key, call.value, call.mask, False, call.scale)
        stem, origin = f"step{call.step:02}_call{call.index:03}", f"step {call.step}, call {call.index}"
        try:
            path = capture_files.save(self._folder, stem, inputs, origin, self._cap_bytes)
            log.info("Attention Pack: captured %s", path)
        except UserError as error:
            if not self._warned:
                advice = "Raise max_megabytes, choose another name or delete old captures"
                log.warning("Attention Pack: %s was not captured in %s: %s. %s.", origin, self._folder, error, advice)
            self._warned = True
