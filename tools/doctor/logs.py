"""Finds the known faults in a ComfyUI or build log."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from ...system.text import MEBIBYTE, read_blocks
from .faults import FAULTS
from .findings import NOTE, WARNING, Fault, Finding, Sign, worst_first
from .snapshot import Snapshot

LOG_LIMIT_BYTES = 1024 * MEBIBYTE
CONTEXT = 1000  # A linker's command is one line of megabytes, so only this much around a sign is read.
QUOTE_LENGTH = 240
_COLOURS = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
# What a forum or a word processor makes of a pasted log.
_TYPOGRAPHY = {"‘": "'", "’": "'", "\u00a0": " "}


@dataclass(frozen=True)
class Sighting:
    fault: Fault
    line_number: int
    line: str


def examine_log(path: str | os.PathLike[str], snapshot: Snapshot) -> list[Finding]:
    """Each fault once, where it first shows. The commands are for the machine of `snapshot`."""
    findings = (
        sighting.fault.found(snapshot, f"line {sighting.line_number}: {sighting.line}")
        for sighting in sightings(read_blocks(path, LOG_LIMIT_BYTES))
    )
    # What is only a note about a machine has, in a log, already made something fail.
    return worst_first(replace(found, severity=WARNING) if found.severity == NOTE else found for found in findings)


def sightings(blocks: Iterable[str]) -> list[Sighting]:
    seen, unseen, lines_before = [], list(FAULTS), 0
    for block in map(_plain, blocks):
        for fault in list(unseen):
            if matches := [match for sign in fault.signs if (match := next(_matches(block, sign), None))]:
                position, line = min(matches)
                seen.append(Sighting(fault, lines_before + block.count("\n", 0, position) + 1, line))
                unseen.remove(fault)
        lines_before += block.count("\n")
    return sorted(seen, key=lambda sighting: sighting.line_number)


def _plain(block: str) -> str:
    for typeset, plain in () if block.isascii() else _TYPOGRAPHY.items():
        block = block.replace(typeset, plain)
    return _COLOURS.sub("", block) if "\x1b" in block else block


def _matches(block: str, sign: Sign) -> Iterator[tuple[int, str]]:
    # str.find is many times faster than a pattern, and most signs never occur.
    position = block.find(sign.words)
    while position >= 0:
        before = block[max(0, position - CONTEXT) : position].rpartition("\n")[2]
        rest = block[position : position + CONTEXT].partition("\n")[0]
        if re.search(sign.beside, before + rest):
            cut = "..." if len(before) > QUOTE_LENGTH // 2 else ""
            quote = (before[-QUOTE_LENGTH // 2 :] + rest)[:QUOTE_LENGTH]
            yield position, cut + "".join(letter if letter.isprintable() else " " for letter in quote).strip()
        position = block.find(sign.words, position + len(rest))
