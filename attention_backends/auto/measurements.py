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
from .. import stores
from ..call import Call, dtype_name
from ..names import ADAPTER_NAMES, FORCED_SDPA_NAMES
from ..notices import log_once

SHIPPED_FOLDER = Path(__file__).resolve().parent / "measured"
SHIPPED_VERSION = 1
# How many doublings away a measured shape still speaks for a call.
LENGTH_REACH, PLANES_REACH = 2, 3


class Bucket(NamedTuple):
    """Calls that are taken to have the same winner. The last three are rounded up to powers of two."""

    dtype: str
    head_size: int
    masking: str
    planes: int  # batch × heads
    queries: int
    keys: int

    @classmethod
    def around(cls, dtype: str, head_size: int, masking: str, planes: int, queries: int, keys: int) -> Bucket:
        return cls(dtype, head_size, masking, *(1 << (size - 1).bit_length() for size in (planes, queries, keys)))

    @classmethod
    def of(cls, call: Call) -> Bucket:
        batches, heads, queries, head_size = call.query.shape
        dtype = dtype_name(call.query.dtype)
        return cls.around(dtype, head_size, call.masking, batches * heads, queries, call.key.shape[2])

    def distance(self, other: Bucket) -> int | None:
        """In doublings; None if it is out of reach."""
        planes, queries, keys = (abs(a.bit_length() - b.bit_length()) for a, b in zip(self[3:], other[3:], strict=True))
        near = self[:3] == other[:3] and planes <= PLANES_REACH and max(queries, keys) <= LENGTH_REACH
        return planes + 2 * (queries + keys) if near else None

    def __str__(self) -> str:
        return f"{self.dtype} {self.planes}x{self.queries}x{self.keys}x{self.head_size} {self.masking}"


class Timing(NamedTuple):
    bucket: Bucket
    seconds: Mapping[str, float]  # of the backends whose output was right
    when: str

    @property
    def fastest_first(self) -> list[str]:
        return fastest_first(self.seconds)


def fastest_first(seconds: Mapping[str, float]) -> list[str]:
    """`sdpa` never goes ahead of the best forced kernel, which it can at most equal."""
    best_forced = min((seconds[name] for name in FORCED_SDPA_NAMES if name in seconds), default=0.0)
    return sorted(
        seconds, key=lambda name: (max(seconds[name], best_forced), 1) if name == "sdpa" else (seconds[name], 0)
    )


def entry(bucket: Bucket, seconds: Mapping[str, float]) -> dict[str, Any]:
    when = datetime.now(timezone.utc).isoformat(timespec="seconds")
    return {"bucket": bucket._asdict(), "seconds": dict(seconds), "when": when}


def save_tuned(device: torch.device, bucket: Bucket, seconds: Mapping[str, float]) -> None:
    tuned(device).put(str(bucket), entry(bucket, seconds))


def tuned(device: torch.device) -> Store[Timing]:
    return stores.store(device, "tuned", _parse)


def raced(device: torch.device) -> Store[Timing]:
    return stores.store(device, "raced", _parse)


def shipped(device: torch.device) -> tuple[Timing, ...]:
    return _read_shipped(SHIPPED_FOLDER / f"{detect(device).arch}.json")


def from_reports(reports: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """What a file in measured/ holds, from the JSON of `attention-pack bench`. A bucket keeps its first shape."""
    timings: dict[Bucket, dict[str, Any]] = {}
    for report in reports:
        for case in report["cases"]:
            shape = case["shape"]
            masking = "key mask" if shape["key_padding"] else "unmasked"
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


def _parse(stored: Any) -> Timing:
    bucket = Bucket(**stored["bucket"])
    if [type(field) for field in bucket] != [str, int, str, int, int, int]:
        raise ValueError("a shape has a field of the wrong type")
    return Timing(bucket, {name: float(seconds) for name, seconds in stored["seconds"].items()}, str(stored["when"]))
