"""One model can feed several samplers, and each reports on its own. These add their reports up."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import Any

from ..patching.timing import receipt

Report = dict[str, Any]


def of_calls(reports: Sequence[Report]) -> Report:
    total = {
        "calls": dict(sum((Counter(report["calls"]) for report in reports), Counter[str]())),
        "notes": list(dict.fromkeys(note for report in reports for note in report["notes"])),
        "finished": all(report["finished"] for report in reports),
    }
    if error := reports[-1]["error"]:
        total["error"] = error
    if sparse := [report["sparse"] for report in reports if "sparse" in report]:
        total["sparse"] = sparse
    if receipts := [report["receipt"] for report in reports if "receipt" in report]:
        total["receipt"] = receipt.added_up(receipts).as_dict()
    return total


def of_captures(reports: Sequence[Report]) -> Report:
    return {
        "folder": reports[-1]["folder"],
        "files": [name for report in reports for name in report["files"]],
        "problem": next((report["problem"] for report in reversed(reports) if report["problem"]), None),
    }
