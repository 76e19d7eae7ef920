"""Runs our functions in a child process, where a hang or a crash costs one call and not the caller."""

from __future__ import annotations

import contextlib
import importlib
import json
import os
import queue
import re
import subprocess
import sys
import tempfile
import threading
import traceback
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from .portable import python_command
from .privacy import shareable

SERVE_FLAG = "--serve-parent"
PACKAGE_ROOT = Path(__file__).resolve().parent.parent
OUTPUT_TAIL = 4000  # characters
OUTPUT_READ_BYTES = 64 * 1024  # so much more that a name on the edge of the tail is still seen whole


class ChildError(RuntimeError):
    """A call gave no result. `kind` is "raised", "crashed" or "timed out"; `output` ends the child's log."""

    def __init__(self, kind: str, message: str, output: str, exit_code: int | None = None) -> None:
        super().__init__(message)
        self.kind = kind
        self.output = output
        self.exit_code = exit_code  # if it crashed


class Worker:
    """One child process that serves calls in turn, and is started anew after it died.

    `environment` is laid over this process's; a value of None removes the variable.
    """

    def __init__(self, environment: Mapping[str, str | None] | None = None) -> None:
        merged = {**os.environ, **(environment or {})}
        self._environment = {name: value for name, value in merged.items() if value is not None}
        self._process: subprocess.Popen[bytes] | None = None

    def call(self, function: str, timeout: float, /, **arguments: Any) -> Any:
        """Call "module:function", named from the package's root. Arguments and result travel as JSON."""
        process = self._process or self._start()
        assert process.stdin is not None
        with contextlib.suppress(OSError):  # A dead child shows below, as the end of its replies.
            process.stdin.write(json.dumps([function, arguments]).encode() + b"\n")
            process.stdin.flush()
        try:
            line = self._replies.get(timeout=max(timeout, 0))
        except queue.Empty:
            raise self._give_up("timed out", f"no answer within {timeout:.0f} s") from None
        if not line.endswith(b"\n"):
            code = process.wait()
            raise self._give_up("crashed", f"the process died with {_describe_exit(code)}", code)
        reply = json.loads(line)
        if "error" in reply:
            raise ChildError("raised", reply["error"], reply["traceback"])
        return reply["result"]

    def answers(self, timeout: float) -> bool:
        """Whether a process runs and takes calls. One that was killed a moment ago still looks alive to the system."""
        with contextlib.suppress(ChildError):
            return self._process is not None and self.call("system.child:pong", timeout)
        return False

    def interrupt(self) -> None:
        """From another thread: end the call in flight, which then fails as crashed."""
        if process := self._process:
            process.kill()

    def close(self) -> None:
        process, self._process = self._process, None
        if process is None:
            return
        process.kill()
        process.wait()
        assert process.stdin is not None
        with contextlib.suppress(OSError):
            process.stdin.close()
        self._log.close()

    def __enter__(self) -> Worker:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _start(self) -> subprocess.Popen[bytes]:
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 (lives as long as the process)
        self._replies: queue.Queue[bytes] = queue.Queue()
        self._process = subprocess.Popen(
            [*python_command(), str(PACKAGE_ROOT / "__main__.py"), SERVE_FLAG],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            env=self._environment,
        )
        threading.Thread(target=_forward_lines, args=(self._process.stdout, self._replies), daemon=True).start()
        return self._process

    def _give_up(self, kind: str, message: str, exit_code: int | None = None) -> ChildError:
        self._log.seek(max(0, self._log.seek(0, os.SEEK_END) - OUTPUT_READ_BYTES))
        output = shareable(self._log.read().decode(errors="replace"))[-OUTPUT_TAIL:]
        self.close()
        return ChildError(kind, message, output, exit_code)


def pong() -> bool:
    return True


def describe_compile_failure(error: ChildError) -> str:
    if error.kind == "raised":
        return f"does not compile: {shareable(str(error)).strip().splitlines()[-1][:300]}"
    hints = re.findall(r"^.*(?:error|ERROR|Assertion).*$", shareable(error.output), re.MULTILINE)
    return f"the compiler {error.kind}: {error}" + (f" ({hints[-1].strip()[:300]})" if hints else "")


def _forward_lines(stream: Any, replies: queue.Queue[bytes]) -> None:
    with stream:
        for line in stream:
            if line.startswith(b'{"'):  # Start-up hooks may print before the child takes over its stdout.
                replies.put(line)
    replies.put(b"")


def _describe_exit(code: int) -> str:
    if code < 0:
        return f"signal {-code}"
    return f"exit code 0x{code:08X}" if code > 255 else f"exit code {code}"


def serve(package: str) -> int:
    """The child's side: answer calls until the parent closes the pipe."""
    replies = os.fdopen(os.dup(1), "w", encoding="ascii")
    os.dup2(2, 1)  # Compilers and drivers print to stdout, which must carry only replies.
    for line in sys.stdin.buffer:
        function, arguments = json.loads(line)
        module, _, name = function.partition(":")
        try:
            result = getattr(importlib.import_module(f"{package}.{module}"), name)(**arguments)
            reply = json.dumps({"result": result})
        except Exception as error:
            reply = json.dumps({"error": f"{type(error).__name__}: {error}", "traceback": traceback.format_exc()})
        print(reply, file=replies, flush=True)
    return 0
