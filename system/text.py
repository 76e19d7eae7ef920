"""Reads the text files that users name, in UTF-8 or UTF-16, with or without a BOM, and with any line ends.

No code page is guessed. All that the pack looks for is ASCII, and a byte that is not Unicode reads as U+FFFD.
"""

from __future__ import annotations

import contextlib
import io
import json
import os
import re
import stat
from collections.abc import Iterator
from typing import TextIO

from .errors import UserError

MEBIBYTE = 1 << 20
BLOCK_LENGTH = 2 * MEBIBYTE
HEAD_LENGTH = 4096
# NUL is not among them: a log holds runs of it after a crash, and where PowerShell's >> has appended UTF-16.
_CONTROLS = re.compile(r"[\x01-\x06\x0e-\x19\x1c-\x1f]")


def read_text(path: str | os.PathLike[str], max_bytes: int = MEBIBYTE) -> str:
    """The file's text, with "\\n" line ends. Raises UserError if it is unreadable, binary or too large."""
    with _open(path, max_bytes) as file:
        text = file.read(max_bytes + 1)
    if len(text) > max_bytes:  # A pipe has no size to ask for.
        raise _too_large(path, max_bytes)
    if "\0" in text:
        raise _not_text(path)
    return _tidy(text, "\n")


def read_blocks(path: str | os.PathLike[str], max_bytes: int) -> Iterator[str]:
    """A log's text in blocks that end with a line, in constant memory. A line longer than a block is split.

    A progress bar's carriage returns stay as they are, unless the log has no other line ends.
    """
    with _open(path, max_bytes) as file:
        total, has_line_feeds = 0, False
        while block := file.read(BLOCK_LENGTH) + file.readline(BLOCK_LENGTH):
            if not total and _looks_binary(block[:HEAD_LENGTH]):
                raise _not_text(path)
            if (total := total + len(block)) > max_bytes:
                raise _too_large(path, max_bytes)
            has_line_feeds = has_line_feeds or "\n" in block
            yield _tidy(block.replace("\0", "").replace("\ufeff", ""), "\r" if has_line_feeds else "\n")


@contextlib.contextmanager
def _open(path: str | os.PathLike[str], max_bytes: int) -> Iterator[TextIO]:
    try:
        status = os.stat(path)
        if stat.S_ISDIR(status.st_mode):
            raise UserError(f"{path} is a folder. Name a file in it.")
        if status.st_size > max_bytes:
            raise _too_large(path, max_bytes)
        with open(path, "rb") as file:
            head = file.peek(4)[:4]  # It is all zeros in a log that was emptied while a program wrote to it.
            yield io.TextIOWrapper(file, json.detect_encoding(head if any(head) else b""), "replace", newline="\n")
    except FileNotFoundError:
        raise UserError(f"{path} does not exist. Check the name, and quote it if it has spaces.") from None
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror or error}.") from None


def _looks_binary(head: str) -> bool:
    return len(_CONTROLS.findall(head)) > max(2, len(head) // 50)


def _tidy(text: str, lone_return: str) -> str:
    return text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", lone_return) if "\r" in text else text


def _too_large(path: str | os.PathLike[str], max_bytes: int) -> UserError:
    limit = f"{max_bytes / MEBIBYTE:g} MiB" if max_bytes >= MEBIBYTE else f"{max_bytes} bytes"
    return UserError(f"{path} is larger than the limit of {limit}. Check that it is the right file, or shorten it.")


def _not_text(path: str | os.PathLike[str]) -> UserError:
    return UserError(f"{path} is not a text file. If it is an archive, unpack it; otherwise save it as plain text.")
