"""What one selector, or the always-on setting, got done in one run, and what its user is told."""

from __future__ import annotations

import logging
import threading
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from ....attention_backends.call import Call
from ....attention_backends.guard.guarded_run import GuardedRun
from ....system.errors import UserError
from ...output import events
from ...output.capture_files import keep_caught_call
from ..forward_pass.evaluation import MODEL, TEXT_ENCODER, VAE, Evaluation
from ..forward_pass.selection import Choice
from ..forward_pass.sparse.sparsity import SparseRun
from ..timing.receipt import Receipt

# How the guard words a NaN that is not attention's doing.
WORDING = {
    VAE: {"subject": "the VAE", "advice": "Start ComfyUI with --fp32-vae."},
    TEXT_ENCODER: {"subject": "the text encoder", "advice": "Start ComfyUI with --fp32-text-enc."},
}
NO_CALLS = "No attention call was seen, so this node changed nothing. The model may have none, or its own kernels."
OVERRULED = "A later node chose the attention for every step that this one covers. Put this node last, or remove one."

logger = logging.getLogger(__name__)


class Tally:
    def __init__(self, choice: Choice) -> None:
        self.choice = choice
        self._guards: dict[str, GuardedRun] = {}  # one per network, since a guard learns how many calls a pass makes
        self._counts: Counter[str] = Counter()
        self._handed_over: Counter[str] = Counter()
        self._notes: dict[str, None] = {}
        self._mutex = threading.Lock()
        self.sparse: SparseRun | None = None

    def guarded(self, part: str, forward: Callable[[], Any], device: torch.device) -> Any:
        with self._mutex:
            if part not in self._guards:
                self._guards[part] = GuardedRun(_tell, self._keep_call, **WORDING.get(part, {}))
        return self._guards[part].evaluate(forward, device)

    def add(self, evaluation: Evaluation) -> None:
        with self._mutex:
            self._counts.update(evaluation.counts)
            self._handed_over.update(evaluation.handed_over)
            self._notes.update(dict.fromkeys(evaluation.notes))
        if self.sparse:
            self.sparse.memory.adopt(evaluation.lessons)

    @property
    def counters(self) -> list[Counter[str]]:
        """Those that a sampler's restart rewinds. The guards rewind their own."""
        return [self._counts, self._handed_over]

    @property
    def calls(self) -> Counter[str]:
        return sum((guard.calls for guard in self._guards.values()), Counter[str]()) + self._counts

    @property
    def handed_over(self) -> Counter[str]:
        return sum((guard.handed_over for guard in self._guards.values()), Counter[str]()) + self._handed_over

    def publish(
        self, part: str, failure: BaseException | None, remarks: Sequence[str] = (), receipt: Receipt | None = None
    ) -> None:
        """`failure` is what ended the run early."""
        choice, calls, finished = self.choice, self.calls, failure is None
        if finished:
            for guard in self._guards.values():
                guard.finish()
            if not calls and not remarks and not choice.by_setting:
                remarks = [NO_CALLS]
        guard_notes = [note for guard in self._guards.values() for note in guard.notes]  # It has logged them already.
        own_notes = [*self._notes, *remarks]
        report: dict[str, Any] = {
            "node_id": choice.node_id,
            "prompt_id": events.prompt_id(),
            "part": part,
            "finished": finished,
            "error": str(failure) if isinstance(failure, UserError) and choice.selection.strict else None,
            "calls": dict(calls.most_common()),
            "handed_over": dict(self.handed_over),
            "notes": list(dict.fromkeys([*guard_notes, *own_notes])),
        }
        if receipt:
            report["receipt"] = receipt.as_dict()
        if finished and self.sparse and (sparse := self.sparse.report()):
            report["sparse"] = sparse
            logger.info("Attention Pack: %s", sparse["text"])
        if choice.on_report:
            choice.on_report(report)
        if not choice.is_shown:
            return
        for note in own_notes:
            logger.warning("Attention Pack: %s", note)
        if calls:
            counts = ", ".join(f"{count} calls on {name}" for name, count in calls.most_common())
            logger.info(
                "Attention Pack: %s%s", counts, "" if part == MODEL else f" in {'the ' * (part in WORDING)}{part}"
            )
        if receipt:
            logger.info("Attention Pack: %s", receipt)
        if choice.node_id is not None:
            events.send(events.RAN, report)
        events.keep(events.RAN if choice.node_id is not None else events.ALWAYS_ON_RAN, report, choice.selection)

    def _keep_call(self, call: Call, backend: str, _cause: str) -> None:
        if self.choice.selection.keep_caught_call and (path := keep_caught_call(call, backend)):
            self._notes[f"The call that {backend} failed on is in the output folder, as {path}."] = None


def remarks(choice: Choice, winners: Mapping[int, object]) -> list[str]:
    """Why a selector had no step, if it had none. `winners` holds the choice that was in force at each step."""
    selection = choice.selection
    if choice.by_setting or not winners or choice in winners.values():
        return []
    if any(map(selection.covers, winners)):
        return [OVERRULED]
    return [
        f"start_step {selection.start_step} and end_step {selection.end_step} cover none of this sampler's "
        f"{max(winners) + 1} steps, which count from 0."
    ]


def _tell(message: str, backend: str | None) -> None:
    events.send(events.GUARD, {"message": message, "backend": backend})
