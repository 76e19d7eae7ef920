"""How fast the backends are on a shape, by the tuner, by the shipped measurements or by a race."""

from __future__ import annotations

import functools
import json
from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime, timezone
from pathlib import Path
from typing import Any, NamedTuple

import torch

from ...system.gpu import detect
from ...system.state import DAMAGE, Store
from ...system.text import read_text
from ..calls.bucket import Bucket
from ..names import ADAPTER_NAMES
from ..notices import log_once
from ..state import stored
from .ranking import fastest_first

SHIPPED_FOLDER = Path(__file__).resolve().parent / "measured"
SHIPPED_VERSION = 1


class Timing(NamedTuple):
    bucket: Bucket
    seconds: Mapping[str, float]  # of the backends whose output was right
    when: str

    @property
    def fastest_first(self) -> list[str]:
        return fastest_first(self.seconds)


def entry(bucket: Bucket, seconds: Mapping[str, float]) -> dict[str, Any]:
    when = datetime.now(timezone.utc).isoformat(timespec="seconds")
    return {"bucket": bucket._asdict(), "seconds": dict(seconds), "when": when}


def save_tuned(device: torch.device, bucket: Bucket, seconds: Mapping[str, float]) -> None:
    tuned(device).put(str(bucket), entry(bucket, seconds))


def tuned(device: torch.device) -> Store[Timing]:
    return stored.of(device).store("tuned", _parse)


def raced(device: torch.device) -> Store[Timing]:
    return stored.of(device).store("raced", _parse)


def shipped(device: torch.device) -> tuple[Timing, ...]:
    return _read_shipped(SHIPPED_FOLDER / f"{detect(device).arch}.json")


def from_reports(reports: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """What a file in measured/ holds, from the JSON of `attention-pack bench`. A bucket keeps its first shape."""
    timings: dict[Bucket, dict[str, Any]] = {}
    for report in reports:
        for case in report["cases"]:
            shape = case["shape"]
            if shape.get("peak"):  # A bucket cannot tell such a call from a plain one.
                continue
            masking = shape.get("masking") or ("key mask" if shape["key_padding"] else "unmasked")
            lengths = shape["batch"] * shape["heads"], shape["queries"], shape["keys"]
            bucket = Bucket.around(shape["dtype"], shape["head_size"], masking, *lengths)
            rows = [row for row in case["rows"] if row["status"] == "ok" and row["backend"] in ADAPTER_NAMES]
            seconds = {row["backend"]: float(f"{row['seconds']:.4g}") for row in rows}
            timings.setdefault(bucket, {"shape": case["name"], **entry(bucket, seconds), "when": report["created"]})
    return {"version": SHIPPED_VERSION, "machine": reports[0]["machine"], "timings": list(timings.values())}


def nearest(timings: Iterable[Timing], bucket: Bucket) -> Timing | None:
    distances = ((bucket.distance(timing.bucket), timing) for timing in timings)
    near = [(distance, timing.bucket, timing) for distance, timing in distances if distance is not None]
    return min(near, key=lambda found: found[:2])[2] if near else None


@functools.lru_cache(maxsize=8)
def _read_shipped(path: Path) -> tuple[Timing, ...]:
    if not path.is_file():
        return ()
    try:
        document = json.loads(read_text(path))
        if document["version"] != SHIPPED_VERSION:
            raise ValueError(f"it is not of version {SHIPPED_VERSION}")
        return tuple(map(_parse, document["timings"]))
    except DAMAGE as damage:
        log_once(f"{path} is damaged ({damage}), so auto races the backends. Install the pack again.")
        return ()


def _parse(saved: Any) -> Timing:
    bucket = Bucket(**saved["bucket"])
    if [type(field) for field in bucket] != [str, int, str, int, int, int]:
        raise ValueError("a shape has a field of the wrong type")
    return Timing(bucket, {name: float(seconds) for name, seconds in saved["seconds"].items()}, str(saved["when"]))
