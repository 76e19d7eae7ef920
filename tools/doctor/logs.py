"""Finds the faults in a ComfyUI or build log."""

from __future__ import annotations

import functools
import heapq
import itertools
import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from ...system.privacy import shareable
from ...system.text import MEBIBYTE, read_blocks
from .faults import FAULTS, crashes, unexplained
from .findings import NOTE, SEVERITIES, WARNING, Fault, Finding, Sign
from .log_header import NO_HEADER, Header
from .log_stack import stack_of
from .log_trouble import troubles
from .snapshot import Snapshot

LOG_LIMIT_BYTES = 1024 * MEBIBYTE
CONTEXT = 1000  # A linker's command is one line of megabytes, so only this much around a sign is read.
QUOTE_LENGTH = 240
REACH = 64 * 1024  # characters on each side of a sign in which its stack, or a closer cause, is looked for
MOST_WEIGHED = 32  # lines with one sign in one block: a log can hold the same error a million times
RUN_STARTS = "got prompt"
MOST_TROUBLES = 256  # weighed in one block
_NAME_NO_CAUSE = (crashes.PROCESS, crashes.GPU_ERROR)  # So the general answer says more than they do.
_ALL_WORDS = {sign.words for fault in FAULTS for sign in fault.signs}
_COLOURS = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
# What a forum or a word processor makes of a pasted log.
_TYPOGRAPHY = {"‘": "'", "’": "'", "\u00a0": " "}


@dataclass(frozen=True)
class Sighting:
    fault: Fault
    line_number: int
    line: str
    header: Header
    grounds: tuple[str, ...]  # what was weighed besides the line


def examine_log(path: str | os.PathLike[str], snapshot: Snapshot) -> list[Finding]:
    """Each fault once, where it first shows. The commands are for the machine of `snapshot`."""
    findings = (
        seen.fault.found(
            replace(snapshot, log=seen.header), "\n".join([f"line {seen.line_number}: {seen.line}", *seen.grounds])
        )
        for seen in sightings(read_blocks(path, LOG_LIMIT_BYTES))
    )
    # What is only a note about a machine has, in a log, already made something fail.
    weighed = (replace(found, severity=WARNING) if found.severity == NOTE else found for found in findings)
    return sorted(weighed, key=lambda found: SEVERITIES.index(found.severity))


def sightings(blocks: Iterable[str]) -> list[Sighting]:
    seen: dict[str, Sighting] = {}  # by title, since the general answer has one for each suspect
    warnings: Counter[str] = Counter()
    lines_before, before, header = 0, "", NO_HEADER
    for block, following in itertools.pairwise(itertools.chain(map(_plain, blocks), [""])):
        page = _Page("".join([before, block, following[:REACH]]), header)
        start, end = len(before), len(before) + len(block)
        known = [(fault, page.first(fault, start, end)) for fault in FAULTS if fault.title not in seen]
        for fault, match in [*known, *page.unexplained(start, end, warnings)]:
            if match and fault.title not in seen:
                line_number = lines_before + page.text.count("\n", start, match.position) + 1
                quote, here = _quote(page.text, match.position), page.header_at(match.position)
                seen[fault.title] = Sighting(fault, line_number, quote, here, match.grounds)
        header, before = page.header_at(end), page.text[max(0, end - REACH) : end]
        lines_before += block.count("\n")
    return sorted(seen.values(), key=lambda sighting: sighting.line_number)


class _Match(NamedTuple):
    position: int
    grounds: tuple[str, ...]


@dataclass(frozen=True)
class _Page:
    """A block of the log, with the ends of its neighbours."""

    text: str
    header: Header  # of the blocks before

    def header_at(self, position: int) -> Header:
        return self.header.updated(self.text, position)

    def first(self, fault: Fault, start: int, end: int) -> _Match | None:
        matches = itertools.islice(self._matches(fault, start, end), MOST_WEIGHED)
        return next((match for match in matches if not self._better_explained(fault, match.position)), None)

    def unexplained(self, start: int, end: int, warnings: Counter[str]) -> list[tuple[Fault, _Match]]:
        found: dict[Fault, _Match] = {}
        causes = [fault for fault in FAULTS if fault not in _NAME_NO_CAUSE]
        for trouble in itertools.islice(troubles(self.text, start, end, REACH, warnings), MOST_TROUBLES):
            fault = unexplained.fault_for(trouble.suspect, trouble.is_error)
            if fault not in found and not self._shows_any(causes, *trouble.span):
                found[fault] = _Match(trouble.position, ())
        return list(found.items())

    def _shows_any(self, faults: Iterable[Fault], start: int, end: int) -> bool:
        return any(next(self._matches(fault, start, end), None) for fault in faults)

    def _better_explained(self, fault: Fault, position: int) -> bool:
        run = self._run_around(position)
        if self._shows_any((other for other in FAULTS if other.id in fault.gives_way_to), *run):
            return True
        in_attention = troubles(self.text, *run, REACH, Counter()) if fault in _NAME_NO_CAUSE else ()
        return any(each.is_error and each.span[0] <= position < each.span[1] for each in in_attention)

    def _run_around(self, position: int) -> tuple[int, int]:
        """Where the run of one workflow starts and ends, as far as the reach goes."""
        start, end = max(0, position - REACH), position + REACH
        next_run = self.text.find(RUN_STARTS, position, end)
        return max(start, self.text.rfind(RUN_STARTS, start, position)), end if next_run < 0 else next_run

    def _matches(self, fault: Fault, start: int, end: int) -> Iterator[_Match]:
        return heapq.merge(*(self._weighed(sign, start, end) for sign in fault.signs if sign.words in self._words))

    @functools.cached_property
    def _words(self) -> set[str]:
        """Those that occur here at all. Many signs share theirs."""
        return {words for words in _ALL_WORDS if words in self.text}

    def _weighed(self, sign: Sign, start: int, end: int) -> Iterator[_Match]:
        for position in itertools.islice(_lines_with(sign, self.text, start, end), MOST_WEIGHED):
            grounds = []
            if sign.under:
                first, last = self._run_around(position)
                stack = stack_of(self.text[first:position], self.text[position:last])
                frames = [next((frame for frame in stack if re.search(part, frame)), None) for part in sign.under]
                if not all(frames):
                    continue
                grounds.append("under " + " and ".join(str(frame).rpartition(":")[2] for frame in frames))
            if sign.on:
                if not sign.on(header := self.header_at(position)):
                    continue
                grounds += [f"with {header}"] if str(header) else []
            yield _Match(position, tuple(grounds))


def _plain(block: str) -> str:
    for typeset, plain in () if block.isascii() else _TYPOGRAPHY.items():
        block = block.replace(typeset, plain)
    return _COLOURS.sub("", block) if "\x1b" in block else block


def _lines_with(sign: Sign, text: str, start: int, end: int) -> Iterator[int]:
    # str.find is many times faster than a pattern, and most signs never occur.
    position = text.find(sign.words, start, end)
    while position >= 0:
        before, rest = _line_around(text, position, CONTEXT)
        if re.search(sign.beside, before + rest):
            yield position
        position = text.find(sign.words, position + len(rest), end)


def _line_around(text: str, position: int, reach: int) -> tuple[str, str]:
    """Of a progress bar's line, only the last drawing counts."""
    before = text[max(0, position - reach) : position].rpartition("\n")[2].rpartition("\r")[2]
    return before, text[position : position + reach].partition("\n")[0].partition("\r")[0]


def _quote(text: str, position: int) -> str:
    before, rest = _line_around(text, position, REACH)
    start = max(0, len(shareable(before)) - QUOTE_LENGTH // 2)
    quote = shareable(before + rest)[start : start + QUOTE_LENGTH]
    return "..." * bool(start) + "".join(letter if letter.isprintable() else " " for letter in quote).strip()
