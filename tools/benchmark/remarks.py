"""What a reader should know about a report's pick: why it is not the fastest row, and what the noise hides."""

from __future__ import annotations

import statistics

from ...attention_backends.names import AUTO_NAMES, BACKEND_NAMES, HOST
from ..harness.row import Row
from .report import PRECISIONS, TIE, Report


def remarks(report: Report) -> list[str]:
    if report.winner is None:
        return []
    cases = [case for case in report.cases if case.winner]
    timed: dict[str, list[Row]] = {}
    for row in (row for case in cases for row in case.rows if row.seconds):
        timed.setdefault(row.backend, []).append(row)
    seconds = {
        name: statistics.geometric_mean(row.seconds for row in rows if row.seconds)
        for name, rows in timed.items()
        if len(rows) == len(cases)
    }
    noise = {name: statistics.mean(row.spread or 0.0 for row in timed[name]) / 2 for name in seconds}
    pick = seconds.pop(report.winner)

    sentences = []
    if seconds.pop(HOST, float("inf")) <= pick:
        sentences.append("No selector beats the model as it is connected.")
    passed_over: dict[str, list[str]] = {}
    for name in sorted(seconds, key=seconds.__getitem__):
        if seconds[name] < pick:
            passed_over.setdefault(_why_not(timed[name][0], report), []).append(name)
    sentences += [f"Faster, but not the pick: {', '.join(names)}. {why}" for why, names in passed_over.items()]
    level = [name for name in seconds if abs(seconds[name] / pick - 1) < max(noise[name], noise[report.winner])]
    if level:
        sentences.append(f"Within the noise of the timings, {report.winner} is level with {', '.join(level)}.")
    return sentences


def _why_not(row: Row, report: Report) -> str:
    if row.precision == "sparse":
        return "Sparse attention changes the result, so that choice is yours."
    if row.backend not in BACKEND_NAMES:
        return "Such rows are for comparison, and no selector offers them."
    if row.precision not in PRECISIONS[: PRECISIONS.index(report.lowest_precision) + 1]:
        return f"lowest_precision is {report.lowest_precision}."
    if row.backend in AUTO_NAMES and len({name for case in report.cases for name in _ran(case.row(row.backend))}) == 1:
        return "A choice that never varied is only that backend, timed a second time."
    if row.backend == "sdpa":
        return "Its own choice of kernel can change, so it yields to a forced kernel of about its speed."
    return f"Within {TIE - 1:.0%}, the more exact backend wins."


def _ran(row: Row | None) -> list[str]:
    return row.ran if row else []
