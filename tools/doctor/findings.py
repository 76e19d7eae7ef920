"""A fault is a kind of failure that we know; a finding is one met on this machine or in a log."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from .advice import Sentence
from .log_header import Header
from .snapshot import Snapshot

ERROR, WARNING, NOTE = SEVERITIES = ("error", "warning", "note")
Remedy = Callable[[Snapshot], Sequence[str]]
Text = Sentence | tuple[Sentence, ...]


@dataclass(frozen=True)
class Finding:
    id: str
    severity: str
    title: str
    evidence: str
    cause: str
    fix: str
    commands: tuple[str, ...]


@dataclass(frozen=True)
class Sign:
    """Words that betray a fault in a log. They count only where the rest holds too."""

    words: str
    beside: str = ""  # a pattern for the same line
    under: tuple[str, ...] = ()  # patterns, each for some "path:function" of the error's stack
    on: Callable[[Header], bool] | None = None  # the machine that wrote the log


@dataclass(frozen=True)
class Fault:
    id: str
    title: str
    cause: Text
    fix: Text
    remedy: Remedy = lambda snapshot: ()
    signs: tuple[Sign, ...] = ()
    severity: str = ERROR
    gives_way_to: tuple[str, ...] = ()  # ids of faults that say more, where one shows in the same run of a log

    def found(self, snapshot: Snapshot, evidence: str = "", commands: Sequence[str] | None = None) -> Finding:
        commands = self.remedy(snapshot) if commands is None else commands
        cause, fix = _written(self.cause, snapshot), _written(self.fix, snapshot)
        return Finding(self.id, self.severity, self.title, evidence, cause, fix, tuple(commands))

    def shows_in(self, error: str) -> bool:
        """By its words alone."""
        return any(sign.words in error for sign in self.signs)


def _written(text: Text, snapshot: Snapshot) -> str:
    sentences = text if isinstance(text, tuple) else (text,)
    return " ".join(filter(None, (each if isinstance(each, str) else each(snapshot) for each in sentences)))


def worst_first(findings: Iterable[Finding]) -> list[Finding]:
    """The first finding of each fault, in their order within each severity."""
    unique: dict[str, Finding] = {}
    for finding in findings:
        unique.setdefault(finding.id, finding)
    return sorted(unique.values(), key=lambda finding: SEVERITIES.index(finding.severity))
