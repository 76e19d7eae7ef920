"""Reads text as people save it: with or without a BOM, in UTF-16, in a Windows code page, with any line ends."""

from __future__ import annotations

import codecs
import contextlib
import json
import locale
import os
import stat
import statistics
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from .errors import UserError

MEBIBYTE = 1 << 20
SNIFF_BYTES = 4096


def read_text(path: str | os.PathLike[str], max_bytes: int = MEBIBYTE) -> str:
    """The file's text, with "\\n" line ends. Raises UserError if it is unreadable, binary or too large."""
    with _open(path, max_bytes) as file:
        data = file.read(max_bytes + 1)
    if len(data) > max_bytes:
        raise _too_large(path, max_bytes)
    text = decode(data)
    if "\0" in text:
        raise _not_text(path)
    return text


def decode(data: bytes) -> str:
    """Bytes from a file or a program as text, with "\\n" line ends and no BOM. Never fails."""
    encoding = _wide_encoding(data[:SNIFF_BYTES])
    return _tidy(data.decode(encoding, "replace") if encoding else _decode_narrow(data)).lstrip("\ufeff")


def read_blocks(path: str | os.PathLike[str], max_bytes: int, block_bytes: int = 4 * MEBIBYTE) -> Iterator[str]:
    """A log's text in blocks that end with a line, in constant memory. A line longer than a block is split.

    A progress bar's carriage returns stay as they are, unless the log has no other line ends.
    """
    with _open(path, max_bytes) as file:
        data = file.read(max(block_bytes, SNIFF_BYTES))
        encoding = _wide_encoding(data[:SNIFF_BYTES])
        if not encoding and _looks_binary(data[:SNIFF_BYTES]):
            raise _not_text(path)
        wide = codecs.getincrementaldecoder(encoding)("replace") if encoding else None
        rest, total, has_line_feeds = b"", 0, False
        while data:
            if (total := total + len(data)) > max_bytes:
                raise _too_large(path, max_bytes)
            rest += wide.decode(data).encode() if wide else data
            # PowerShell's >> appends UTF-16 to whatever the file held. Without the NULs, its ASCII still reads.
            rest = rest.replace(b"\0", b"")
            has_line_feeds = has_line_feeds or b"\n" in rest
            end = rest.rfind(b"\n") + 1 or (len(rest.rstrip(b"\r")) if len(rest) > block_bytes else 0)
            if end:
                yield _decode_log(rest[:end], has_line_feeds)
            rest, data = rest[end:], file.read(block_bytes)
        if rest:
            yield _decode_log(rest, has_line_feeds)


def _decode_log(data: bytes, has_line_feeds: bool) -> str:
    try:
        text = data.decode()
    except UnicodeDecodeError:  # Each tool that wrote to the log chose its own encoding.
        text = "\n".join(line.decode() if line.isascii() else _decode_narrow(line) for line in data.split(b"\n"))
    return _tidy(text, "\r" if has_line_feeds else "\n").replace("\ufeff", "")


@contextlib.contextmanager
def _open(path: str | os.PathLike[str], max_bytes: int) -> Iterator[BinaryIO]:
    try:
        status = os.stat(path)
        if stat.S_ISDIR(status.st_mode):
            raise UserError(f"{path} is a folder. Name a file in it.")
        if status.st_size > max_bytes:
            raise _too_large(path, max_bytes)
        with Path(path).open("rb") as file:
            yield file
    except FileNotFoundError:
        raise UserError(f"{path} does not exist. Check the name, and quote it if it has spaces.") from None
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror or error}.") from None


def _wide_encoding(head: bytes) -> str | None:
    """By the BOM, or else by what most groups of four bytes look like. The doctor may have no other library."""
    encoding = json.detect_encoding(head)
    if encoding not in ("utf-16", "utf-32"):
        groups = filter(any, (head[start : start + 4] for start in range(0, len(head), 4)))
        encoding = statistics.mode([*map(json.detect_encoding, groups)] or ["utf-8"])
    return None if encoding.startswith("utf-8") else encoding


def _decode_narrow(data: bytes) -> str:
    for encoding in ("utf-8", _ansi_code_page()):
        with contextlib.suppress(UnicodeDecodeError, LookupError):
            return data.decode(encoding)
    return data.decode("cp1252", "replace")


def _ansi_code_page() -> str:
    return "mbcs" if os.name == "nt" else locale.getpreferredencoding(False)


def _looks_binary(head: bytes) -> bool:
    # NUL is left out of the count: logs hold runs of it after a crash, and in appended UTF-16.
    controls = sum(0 < byte < 32 and byte not in b"\a\b\t\n\v\f\r\x1a\x1b" for byte in head)
    return controls > max(2, len(head) // 50)


def _tidy(text: str, lone_return: str = "\n") -> str:
    return text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", lone_return) if "\r" in text else text


def _too_large(path: str | os.PathLike[str], max_bytes: int) -> UserError:
    limit = f"{max_bytes / MEBIBYTE:g} MiB" if max_bytes >= MEBIBYTE else f"{max_bytes} bytes"
    return UserError(f"{path} is larger than the limit of {limit}. Check that it is the right file, or shorten it.")


def _not_text(path: str | os.PathLike[str]) -> UserError:
    return UserError(f"{path} is not a text file. If it is an archive, unpack it; otherwise save it as plain text.")
