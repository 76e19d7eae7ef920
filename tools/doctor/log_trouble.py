"""Finds the errors and repeated warnings of a log that came through attention, known to the doctor or not."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from .log_stack import CRASH, LONGEST_GAP, stack_of
from .log_suspects import Suspect, suspect_of

REPEATED = 3
LONGEST_LINE = 2000
MOST_ALIKE = 32  # errors with the same words whose stacks are read in one block
MOST_KINDS = 2000  # of errors in one block, and of warnings in the whole log
REST_OF_MESSAGE = 30  # lines: a Triton error quotes the kernel before it gives its reason
REST_OF_WARNING = 4
_CLUE = re.compile(r"Error|Exception|[fF]atal |tt(?:ention|n)|TT(?:ENTION|N)|x[fF]ormers")
# What can stand before a message: times, a forum's quotation marks, and a progress bar that has not ended its line.
_LEAD_IN = re.compile(r"(?:\[?\d{4}-\d\d-\d\d[ T][\d:.,]+\]?(?: - | )|root - |> ?| *\d+%\|[^\]]*\] *)*")
_ANNOUNCED = re.compile(r"!!! Exception|\*\*Exception Message")
_RAISED = re.compile(r"(?:\[\w+\] )?[\w.]*(?:Error|Exception)(?::|$)")
_ERROR_ENDS = re.compile(r"got prompt|Prompt executed|## System Information")
_NEXT_MESSAGE = re.compile(rf"\n(\[?\d{{4}}-|\[[A-Z]+\] |!!! |Traceback|{_RAISED.pattern}|{_ERROR_ENDS.pattern})")
_NOT_A_FAULT = re.compile(r"InterruptProcessingException|Attention Pack:| \[[a-z\d-]+\]$|:\d+:\d+: |\(\d+(,\d+)?\): ")
_WARNS = re.compile(r"(?i)error|fail|warning|f[ae]ll(ing|s)? ?back|instead|(un|not )(supported|available)|cannot")
# ComfyUI's words for an error that it goes on after. Whatever follows them is the package's own text.
_CAUGHT = re.compile(r"(?<![\"'])(?:Flash Attention failed, using|Error running (?i:sage ?attention\d?))")
_PYTHON_WARNING = re.compile(r"(.+\.py):\d+: \w*Warning: (.*)")


class Trouble(NamedTuple):
    position: int
    suspect: Suspect
    is_error: bool
    span: tuple[int, int]  # the text that belongs to it, in which a known sign would say more


def troubles(text: str, start: int, end: int, reach: int, warnings: Counter[str]) -> Iterator[Trouble]:
    """Those between `start` and `end`. `warnings` carries the counts from block to block."""
    errors: Counter[str] = Counter()
    while clue := _CLUE.search(text, start, end):
        before = text[max(0, clue.start() - LONGEST_LINE) : clue.start()].rpartition("\n")[2].rpartition("\r")[2]
        rest = text[clue.start() : clue.start() + LONGEST_LINE].partition("\n")[0].partition("\r")[0]
        position, start = clue.start() - len(before), clue.start() + len(rest)
        line = _LEAD_IN.sub("", before + rest, count=1)
        if caught := _CAUGHT.search(line):
            if _count(errors, line) == 1 and (suspect := suspect_of(caught[0])):
                yield Trouble(position, suspect, False, _span_of_warning(text, position))
        elif _RAISED.match(line) or _ANNOUNCED.search(line) or CRASH.search(line):
            if 0 < _count(errors, line) <= MOST_ALIKE and not _NOT_A_FAULT.search(line):
                stack = stack_of(*_around(text, position, reach))
                if suspect := suspect_of(line, stack):
                    yield Trouble(position, suspect, True, _span_of_error(text, position, reach))
        # What is indented is a stack, source code or the rest of a message.
        elif not line[:1].isspace() and _WARNS.search(line) and not _NOT_A_FAULT.search(line):
            enough = 1 if "[ERROR]" in line else REPEATED
            if _count(warnings, line) == enough and (suspect := _suspect_of_warning(line)):
                yield Trouble(position, suspect, False, _span_of_warning(text, position))


def _count(counts: Counter[str], line: str) -> int:
    """0 for a new kind of line, once there are too many."""
    kind = re.sub(r"\d+", "", line)
    if kind in counts or len(counts) < MOST_KINDS:
        counts[kind] += 1
    return counts[kind]


def _suspect_of_warning(line: str) -> Suspect | None:
    if not (match := _PYTHON_WARNING.match(line)):
        return suspect_of(line)
    frame = match[1].replace("\\", "/") + ":<warning>"  # Python names only the file.
    return None if re.search("Future|Deprecation", line) else suspect_of(match[2], [frame])


def _around(text: str, position: int, reach: int) -> tuple[str, str]:
    """A line without frames above it takes those below only if it announces them."""
    before, after = text[max(0, position - reach) : position], text[position : position + reach]
    line = after.partition("\n")[0]
    return _ERROR_ENDS.split(before)[-1], _ERROR_ENDS.split(after)[0] if _has_stack_below(line) else line


def _has_stack_below(line: str) -> bool:
    return bool(_ANNOUNCED.search(line) or CRASH.search(line))


def _span_of_error(text: str, position: int, reach: int) -> tuple[int, int]:
    """ComfyUI announces the error that ends a run, and all up to the run's end is about it."""
    before, after = _around(text, position, reach)
    line = after.partition("\n")[0]
    announced = _ANNOUNCED.search(before + line)
    first = position - len(before) + announced.start() if announced else position
    if CRASH.search(line):  # A compiler that aborts has its say first.
        first = position - len("\n".join(before.split("\n")[-LONGEST_GAP:]))
    last = position + reach if announced else _lines_on(text, position, REST_OF_MESSAGE)
    ends = _ERROR_ENDS.search(text, position, last)
    last = ends.start() if ends else last
    if not announced and (another := text.find("Traceback (most recent", position, last)) >= 0:
        last = another
    return min(first, position), last


def _span_of_warning(text: str, position: int) -> tuple[int, int]:
    """It may quote an error of several lines, and ends where another message starts."""
    last = _lines_on(text, position, REST_OF_WARNING)
    another = _NEXT_MESSAGE.search(text, position, last)
    return position, another.start() if another else last


def _lines_on(text: str, position: int, lines: int) -> int:
    return position + len("\n".join(text[position : position + lines * LONGEST_LINE].split("\n")[:lines]))
