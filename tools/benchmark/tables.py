"""A report as text for the terminal, and as Markdown for a forum."""

from __future__ import annotations

import re
from collections.abc import Callable

from ..harness.formatting import format_bytes, format_seconds, printable
from ..harness.row import BASELINE, OK, Row
from .remarks import remarks
from .report import Case, Report

_METHODS = {
    "shapes": "Times are per call, end to end. Error is relative to float32. Memory includes the output.",
    "model": f"Times are per step, after warm-up. Difference is relative to the latent that {BASELINE} gives.",
}


def _two_decimals(value: float) -> str:
    return f"{value:.2f}" if value >= 0.005 else "<0.01"


# Heading, the row's field, and how its value is written.
Column = tuple[str, str, Callable[[float], str]]
_SPEEDUP: Column = (f"vs {BASELINE}", "speedup", lambda factor: f"{_two_decimals(factor)}x")
_MEMORY: Column = ("peak memory", "peak_bytes", format_bytes)
_WARMUP: Column = ("warm-up", "warmup_seconds", "{:.2f} s".format)
_COLUMNS: dict[str, list[Column]] = {
    "shapes": [
        ("time", "seconds", format_seconds),
        ("TFLOP/s", "tflops", lambda rate: f"{rate:.0f}" if rate >= 100 else _two_decimals(rate)),
        _SPEEDUP,
        ("error", "error", "{:.4f}".format),
        _MEMORY,
        _WARMUP,
    ],
    "model": [
        ("per step", "seconds", format_seconds),
        _SPEEDUP,
        ("difference", "error", "{:.4f}".format),
        _MEMORY,
        ("in attention", "attention_share", "{:.0%}".format),
        ("fallbacks", "fallbacks", str),
        _WARMUP,
    ],
}


def as_text(report: Report) -> str:
    lines = [" | ".join(f"{label}: {value}" for label, value in report.machine.items()), *report.notes]
    for case in report.cases:
        table = _cells(report.kind, case)
        widths = [max(len(cells[index]) for cells in table) for index in range(len(table[0]))]
        lines += ["", f"{case.name}: {case.description}"]
        for rank, backend, *figures, note in table:
            numbers = (figure.rjust(width) for figure, width in zip(figures, widths[2:-1], strict=True))
            lines.append("  ".join([rank.rjust(widths[0]), backend.ljust(widths[1]), *numbers, note]).rstrip())
    if report.unavailable:
        lines += ["", "Not available here:", *(f"  {name}: {why}" for name, why in report.unavailable.items())]
    lines += ["", _METHODS[report.kind], _verdict(report), *remarks(report)]
    return "\n".join(printable(line) for line in lines) + "\n"


def as_markdown(report: Report) -> str:
    verdict = [f"**{_escape(_verdict(report))}**", *map(_escape, remarks(report))]
    lines = ["## Attention Pack benchmark", "", " ".join(verdict), ""]
    lines += [f"- {label}: {_escape(value)}" for label, value in report.machine.items()]
    for note in report.notes:
        lines += ["", f"> {_escape(note)}"]
    for case in report.cases:
        heading, *rows = _cells(report.kind, case)
        alignment = ["--:", ":--", *["--:"] * (len(heading) - 3), ":--"]
        table = [heading, alignment, *([_escape(cell) for cell in cells] for cells in rows)]
        lines += ["", f"### {_escape(case.name)}", "", _escape(case.description), ""]
        lines += [f"| {' | '.join(cells)} |" for cells in table]
    if report.unavailable:
        lines += ["", "Not available here:", ""]
        lines += [f"- {name}: {_escape(why)}" for name, why in report.unavailable.items()]
    return "\n".join([*lines, "", _METHODS[report.kind]]) + "\n"


def _verdict(report: Report) -> str:
    if report.winner is None:
        return "No winner: no backend that may win was right in every case."
    return f"Pick {report.winner}."


def _cells(kind: str, case: Case) -> list[list[str]]:
    columns = [column for column in _COLUMNS[kind] if any(getattr(row, column[1]) is not None for row in case.rows)]
    table = [["#", "backend", *(heading for heading, _, _ in columns), "note"]]
    for row in case.rows:
        figures = ("-" if getattr(row, name) is None else write(getattr(row, name)) for _, name, write in columns)
        table.append([str(row.rank or "-"), row.backend, *figures, _note(row)])
    return table


def _note(row: Row) -> str:
    if row.status != OK:
        return f"{row.status.upper() if row.status in ('wrong', 'failed') else row.status}: {row.detail}"
    ran = f"ran {', '.join(row.ran)}" if row.ran and row.ran != [row.backend] else ""
    return "; ".join(filter(None, [ran or row.tile, row.detail]))


def _escape(text: str) -> str:
    """File names and error messages stay text. An underscore inside a word is already plain in Markdown."""
    return re.sub(r"[\\`*\[\]<>|&~#$]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", printable(text))
