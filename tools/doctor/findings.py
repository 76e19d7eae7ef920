"""A fault is a kind of failure that we know; a finding is one met on this machine or in a log."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from .snapshot import Snapshot

ERROR, WARNING, NOTE = SEVERITIES = ("error", "warning", "note")
Remedy = Callable[[Snapshot], Sequence[str]]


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
    """Words that betray a fault in a log. `beside` is a pattern that the same line must also hold."""

    words: str
    beside: str = ""


@dataclass(frozen=True)
class Fault:
    id: str
    title: str
    cause: str
    fix: str
    remedy: Remedy = lambda snapshot: ()
    signs: tuple[Sign, ...] = ()
    severity: str = ERROR

    def found(self, snapshot: Snapshot, evidence: str = "", commands: Sequence[str] | None = None) -> Finding:
        commands = self.remedy(snapshot) if commands is None else commands
        return Finding(self.id, self.severity, self.title, evidence, self.cause, self.fix, tuple(commands))


def worst_first(findings: Iterable[Finding]) -> list[Finding]:
    """The first finding of each fault, in their order within each severity."""
    unique: dict[str, Finding] = {}
    for finding in findings:
        unique.setdefault(finding.id, finding)
    return sorted(unique.values(), key=lambda finding: SEVERITIES.index(finding.severity))
