"""What a selector tells its user after a run."""

from __future__ import annotations

import logging
from collections import Counter
from collections.abc import Mapping, Sequence

from .. import events
from .selection import Choice

OTHER_NODE = "another node"  # stands in the counts for an override that is not ours
NO_CALLS = (
    "No attention call came through this node, so it changed nothing. Either this model does not use ComfyUI's "
    "attention override, or another node handled every call, or it was compiled without this node: then restart."
)
OVERRULED = "A later node chose the attention for every step that this one covers. Put this node last, or remove one."

logger = logging.getLogger(__name__)


def remarks(choice: Choice, winners: Mapping[int, object], calls: Counter[str]) -> list[str]:
    """Why a selector had no effect, if it had none. `winners` holds the choice that was in force at each step."""
    selection = choice.selection
    if winners and not any(map(selection.covers, winners)):
        return [
            f"start_step {selection.start_step} and end_step {selection.end_step} cover none of this sampler's "
            f"{max(winners) + 1} steps, which count from 0."
        ]
    if winners and choice not in winners.values():
        return [OVERRULED]
    return [] if calls else [NO_CALLS]


def publish(choice: Choice, calls: Counter[str], guard_notes: Sequence[str], own_notes: Sequence[str]) -> None:
    """The guard has logged its notes already."""
    report = {
        "node_id": choice.node_id,
        "prompt_id": getattr(events.prompt_server(), "last_prompt_id", None),
        "calls": dict(calls.most_common()),
        "notes": [*guard_notes, *own_notes],
    }
    if choice.on_report:
        choice.on_report(report)
    if choice.node_id is None:
        return
    for note in own_notes:
        logger.warning("Attention Pack: %s", note)
    if calls:
        logger.info("Attention Pack: %s", ", ".join(f"{count} calls on {name}" for name, count in calls.most_common()))
    events.send(events.RAN, report)
