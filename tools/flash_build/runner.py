"""Runs a build's steps, with progress on the screen and everything in a log."""

from __future__ import annotations

import contextlib
import re
import subprocess
import time
from collections.abc import Callable, Mapping
from typing import BinaryIO

from .plan import Step

POLL_SECONDS = 0.5
QUIET_SECONDS = 60
_NINJA_STATUS = re.compile(rb"^\s*\[(\d+)/(\d+)\] ", re.MULTILINE)


class Progress:
    """Tells each percent of ninja's count, and says something at least once a minute."""

    def __init__(self, say: Callable[[str], None], clock: Callable[[], float] = time.monotonic) -> None:
        self._say, self._clock = say, clock
        self._started = self._said = clock()
        self._first: tuple[float, int] | None = None
        self._done = self._total = 0
        self._percent = -1
        self._rest = b""

    def read(self, output: bytes) -> None:
        lines, _, self._rest = (self._rest + output).rpartition(b"\n")
        now = self._clock()
        if counts := _NINJA_STATUS.findall(lines):
            self._done, self._total = map(int, counts[-1])
            self._first = self._first or (now, self._done)
        percent = 100 * self._done // self._total if self._total else -1
        if percent != self._percent or now - self._said >= QUIET_SECONDS:
            self._percent, self._said = percent, now
            self._say(f"  {self._state(now)}")

    def _state(self, now: float) -> str:
        spent = f"{(now - self._started) / 60:.0f} min"
        if self._first is None:
            return f"still at work after {spent}"
        since, done_then = self._first
        state = f"{self._done}/{self._total} files ({self._percent}%) after {spent}"
        if done_then < self._done < self._total:
            state += (
                f", about {(now - since) / (self._done - done_then) * (self._total - self._done) / 60:.0f} min left"
            )
        return state


def run_step(step: Step, environment: Mapping[str, str], log: BinaryIO, say: Callable[[str], None]) -> bool:
    """The child writes straight to the log, so nothing is lost if this process dies."""
    say(f"{step.title}...")
    log.write(f"\n> {subprocess.list2cmdline(step.command)}\n".encode(errors="replace"))
    log.flush()
    progress = Progress(say)
    with open(log.name, "rb") as output:
        output.seek(0, 2)
        try:
            process = subprocess.Popen(step.command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, env=environment)
        except OSError as error:
            log.write(f"error: cannot start {step.command[0]}: {error}\n".encode(errors="replace"))
            return False
        try:
            while process.returncode is None:
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(POLL_SECONDS)
                progress.read(output.read())
        finally:
            if process.poll() is None:
                _end_with_descendants(process)
    return process.returncode == 0


def _end_with_descendants(process: subprocess.Popen[bytes]) -> None:
    import psutil

    # ninja gives each compiler a process group of its own, which an interrupt does not reach.
    with contextlib.suppress(psutil.Error):
        parent = psutil.Process(process.pid)
        for member in [parent, *parent.children(recursive=True)]:
            with contextlib.suppress(psutil.Error):
                member.kill()
    process.wait()
