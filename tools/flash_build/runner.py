"""Runs a build's steps, with progress on the screen and everything in a log."""

from __future__ import annotations

import contextlib
import re
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from typing import BinaryIO

from tqdm import tqdm

from .plan import Step

POLL_SECONDS = 0.5
LOG_SECONDS = 60  # A log keeps every drawing of the bar.
_NINJA_STATUS = re.compile(rb"^\s*\[(\d+)/(\d+)\] ", re.MULTILINE)


class NinjaBar(tqdm):
    """Ninja's count of files, read from its output. Until that comes, only the time that has passed."""

    def __init__(self) -> None:
        super().__init__(unit=" files", miniters=0, smoothing=0, mininterval=_redraw_seconds())
        self._unfinished_line = b""

    def follow(self, output: bytes) -> None:
        lines, _, self._unfinished_line = (self._unfinished_line + output).rpartition(b"\n")
        done = self.n
        if counts := _NINJA_STATUS.findall(lines):
            done, self.total = map(int, counts[-1])
        self.update(done - self.n)


def run_step(step: Step, environment: Mapping[str, str], log: BinaryIO, say: Callable[[str], None]) -> bool:
    """The child writes straight to the log, so nothing is lost if this process dies."""
    say(f"{step.title}...")
    with open(log.name, "rb") as output, NinjaBar() as bar:
        output.seek(0, 2)
        if (process := _start(step, environment, log)) is None:
            return False
        try:
            while process.returncode is None:
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(POLL_SECONDS)
                bar.follow(output.read())
        finally:
            if process.poll() is None:
                _end_with_descendants(process)
    return process.returncode == 0


def run_together(steps: Sequence[Step], jobs: int, environment: Mapping[str, str], log: BinaryIO) -> Step | None:
    """The first step that failed, which ends the others."""
    waiting, running = list(steps), dict[subprocess.Popen[bytes], Step]()
    with tqdm(total=len(steps), unit=" kernels", miniters=0, smoothing=0, mininterval=_redraw_seconds()) as bar:
        try:
            while waiting or running:
                while waiting and len(running) < jobs:
                    step = waiting.pop(0)
                    if (process := _start(step, environment, log)) is None:
                        return step
                    running[process] = step
                time.sleep(POLL_SECONDS / 5)
                for process in [process for process in running if process.poll() is not None]:
                    step = running.pop(process)
                    if process.returncode:
                        return step
                bar.update(len(steps) - len(waiting) - len(running) - bar.n)
        finally:
            for process in running:
                _end_with_descendants(process)
    return None


def _start(step: Step, environment: Mapping[str, str], log: BinaryIO) -> subprocess.Popen[bytes] | None:
    log.write(f"\n> {subprocess.list2cmdline(step.command)}\n".encode(errors="replace"))
    log.flush()
    try:
        return subprocess.Popen(step.command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, env=environment)
    except OSError as error:
        log.write(f"error: cannot start {step.command[0]}: {error}\n".encode(errors="replace"))
        log.flush()
        return None


def _redraw_seconds() -> float:
    return POLL_SECONDS if sys.stderr.isatty() else LOG_SECONDS


def _end_with_descendants(process: subprocess.Popen[bytes]) -> None:
    import psutil

    # ninja gives each compiler a process group of its own, which an interrupt does not reach.
    with contextlib.suppress(psutil.Error):
        parent = psutil.Process(process.pid)
        for member in [parent, *parent.children(recursive=True)]:
            with contextlib.suppress(psutil.Error):
                member.kill()
    process.wait()
