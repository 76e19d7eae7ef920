"""The capture node."""

from __future__ import annotations

import functools
import logging
import re
from collections.abc import Callable, Container
from pathlib import Path
from typing import Any

from torch import Tensor

from comfy_api.latest import io
from comfy_execution.utils import get_executing_context

from ..attention_backends.call import Call
from ..system.errors import UserError
from .output import capture_files, events
from .output.capture_files import MEGABYTE, SUBFOLDER
from .patching.forward_pass.calls import ObservedCall
from .patching.forward_pass.selection import LAST_STEP
from .patching.models import always_on
from .patching.models.patch import observe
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
            hidden=[io.Hidden.unique_id],
            not_idempotent=True,  # The model reports to this node, so an equal node must not get it from the cache.
        )

    @classmethod
    def fingerprint_inputs(cls, name: str | None = None, **_: Any) -> int:
        """Deleting the captures makes the next run sample, and save them, again."""
        return capture_files.losses(capture_files.root() / (name or "").strip())

    @classmethod
    def execute(cls, model: Any, name: str, steps: str, calls: str, max_megabytes: int) -> io.NodeOutput:
        folder = capture_files.folder_for(name.strip())
        recorder = Recorder(folder, Numbers("steps", steps), chosen_calls(calls), max_megabytes * MEGABYTE)
        tell = functools.partial(recorder.tell, cls.hidden.unique_id if cls.hidden else None)
        return io.NodeOutput(
            observe(model, recorder, tell), ui={"text": [f"Saves to output/{SUBFOLDER}/{folder.name}"]}
        )


def chosen_calls(text: str) -> Numbers | None:
    return None if text.strip().lower() == DISTINCT else Numbers("calls", text)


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
        self._seen: set[object] = set()
        self._files: list[str] = []
        self._problem: str | None = None
        self._benchmark: object = None  # ComfyUI's context of the benchmark node that sampled last

    def __call__(self, observed: ObservedCall, proceed: Callable[[], Tensor]) -> Tensor:
        call, step, index, _ = observed
        if self._benchmark and self._benchmark != get_executing_context():
            self._seen, self._benchmark = set(), None
        if step in self._steps and (self._calls is None or index in self._calls):
            # A step may evaluate the model several times, and the first stands for them all.
            identity = (call.query.shape, call.key.shape, call.mask is None) if self._calls is None else index
            if (step, identity) not in self._seen:
                self._seen.add((step, identity))
                self._save(call._replace(extras=None), step, index)
        return proceed()

    def tell(self, node_id: str | None, steps: int) -> None:
        """At the end of a run, which the next one knows nothing of, unless both are passes of one benchmark."""
        files, problem = self._files, self._problem
        self._files, self._problem = [], None
        self._benchmark = get_executing_context() if always_on.is_suspended() else None
        if self._benchmark is None:
            self._seen = set()
        elif not files and not problem:
            return
        if not files and not problem:
            has_step = any(step in self._steps for step in range(steps))
            lacking = "no such call was made" if has_step else f"this sampler has {steps} steps, which count from 0"
            problem = f"Nothing was captured: {lacking}."
            log.warning("Attention Pack: %s", problem)
        folder = f"output/{SUBFOLDER}/{self._folder.name}"
        result = {
            "prompt_id": events.prompt_id(),
            "node_id": node_id,
            "folder": folder,
            "files": files,
            "problem": problem,
        }
        events.send(events.CAPTURED, result)
        events.keep(events.CAPTURED, result)

    def _save(self, call: Call, step: int, index: int) -> None:
        stem, origin = f"step{step:02}_call{index:03}", f"step {step}, call {index}"
        try:
            path = capture_files.save(self._folder, stem, call, origin, self._cap_bytes)
            log.info("Attention Pack: captured %s", path)
            self._files.append(path.name)
        except UserError as error:
            if not self._problem:
                advice = "Raise max_megabytes, choose another name or delete old captures"
                self._problem = f"At {origin}, nothing was saved: {error}. {advice}."
                log.warning("Attention Pack: %s The folder is %s.", self._problem, self._folder)
