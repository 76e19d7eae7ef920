"""Asks another program a short question."""

from __future__ import annotations

import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Answer:
    ok: bool
    text: str


def ask(
    command: Sequence[str] | str,
    timeout: float = 20,
    environment: Mapping[str, str] | None = None,
    folder: str | None = None,
    encoding: str | None = None,  # what it writes in, if not the locale's
) -> Answer:
    """Never raises: a program that is missing or hangs gives an answer that says so."""
    # A file and not a pipe, which a grandchild could hold open past the time limit.
    with tempfile.TemporaryFile("w+", encoding=encoding, errors="replace") as output:
        try:
            code = subprocess.call(
                command,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                env=environment,
                cwd=folder,
                timeout=timeout,
            )
        except subprocess.TimeoutExpired:
            return Answer(False, f"no answer within {timeout:g} s")
        except OSError as error:
            return Answer(False, str(error))
        output.seek(0)
        return Answer(code == 0, output.read().strip())
