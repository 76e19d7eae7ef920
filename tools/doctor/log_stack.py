"""The Python stack that goes with a line of a log."""

from __future__ import annotations

import re
from collections.abc import Sequence

LONGEST_GAP = 12  # lines that are no frames: source lines, markers, and the rest of an error's message
LONGEST_LINE = 1000
_FRAME = re.compile(r'File "([^"]*)", line \d+,? in ([\w<>.]+)')
CRASH = re.compile(r"Windows fatal exception|Fatal Python error")
_ANNOUNCES = re.compile(r"!!! Exception|Exception Message")
_STARTS_STACK = re.compile(r"most recent call (last|first)")


def stack_of(before: str, after: str) -> list[str]:
    """Frames as "path:function", innermost first. `before` ends, and `after` starts, within the line."""
    earlier, later = before.split("\n"), after.split("\n")
    line = earlier.pop() + later.pop(0)
    if CRASH.search(line):  # A crash lists every thread, each with its innermost call first.
        crashed = next((index for index, text in enumerate(later) if "Current thread" in text), 0)
        return _frames(later[crashed:])
    frames_above = [] if _ANNOUNCES.search(line) else _frames(earlier[::-1])
    return frames_above or _frames(later)[::-1]


def _frames(lines: Sequence[str]) -> list[str]:
    """The first run of frames in these lines, if it starts soon."""
    frames: list[str] = []
    gap = 0
    for line in lines:
        if match := _FRAME.search(line[:LONGEST_LINE]):
            frames.append(re.sub(r"\\+", "/", f"{match[1]}:{match[2]}"))
            gap = 0
        elif gap == LONGEST_GAP or (frames and _STARTS_STACK.search(line)):
            break
        else:
            gap += 1
    return frames
