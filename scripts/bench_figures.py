"""Turns the JSON of `attention-pack bench` into the speed targets' ratios, a Markdown table and an SVG chart."""

from __future__ import annotations

import argparse
import json
import statistics
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple
from xml.etree import ElementTree

PEER_32X16 = "sageattention_32x16"
MEMORY_TARGETS = {"fa2_triton": 1.05, "sage_triton": 1.6, "sage_triton_fp8": 2.1}
# The table's and the chart's backends. Peers are grey, ours in colour.
COLOURS = {
    "sdpa_flash": "#c9ced6",
    "sdpa_cudnn": "#9aa3af",
    "fa2_triton": "#2b7bd9",
    "sageattention": "#6b7480",
    "comfy_kitchen": "#414852",
    "sage_triton": "#e8871e",
    "sage_triton_fp8": "#c8401f",
}
TABLE_ONLY = (PEER_32X16, "sage_triton_32x16", "auto", "auto_quantized")


@dataclass
class Case:
    name: str
    shape: dict[str, Any]
    rows: dict[str, dict[str, Any]]  # the correct ones

    @property
    def is_plain(self) -> bool:
        return not any(map(self.shape.get, ("key_padding", "mask", "peak")))

    @property
    def is_self_attention(self) -> bool:
        return self.shape["queries"] == self.shape["keys"]

    @property
    def is_wide(self) -> bool:
        return self.shape["head_size"] > 256

    @property
    def is_main(self) -> bool:
        """A diffusion model's plain self-attention."""
        return self.is_plain and self.is_self_attention and not self.is_wide and self.shape["keys"] > 32

    def ratio(self, backend: str, *peers: str) -> float | None:
        """How many times as fast as the fastest of the peers that ran."""
        times = [self.rows[peer]["seconds"] for peer in peers if peer in self.rows]
        return min(times) / self.rows[backend]["seconds"] if times and backend in self.rows else None

    def figure(self, backend: str, name: str) -> float | None:
        return self.rows.get(backend, {}).get(name)


class Target(NamedTuple):
    what: str
    goal: float
    values: Mapping[str, float | None]  # by shape
    at_most: bool = False

    def line(self) -> str:
        found = {shape: value for shape, value in self.values.items() if value is not None}
        missed = [shape for shape, value in found.items() if (value > self.goal if self.at_most else value < self.goal)]
        verdict = f"missed: {', '.join(missed)}" if missed else "met" if found else "not measured"
        if found and (absent := [shape for shape in self.values if shape not in found]):
            verdict += f"; not measured: {', '.join(absent)}"
        figures = ", ".join(f"{shape} {value:.3f}" for shape, value in found.items())
        return f"| {self.what} | {'≤' if self.at_most else '≥'} {self.goal} | {figures} | {verdict} |"


def read_report(path: Path) -> tuple[dict[str, str], list[Case]]:
    try:
        report = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        sys.exit(f"{path} cannot be read as JSON: {error}")
    header = [report.get(key) for key in ("format", "version", "kind")] if isinstance(report, dict) else None
    if header != ["attention-pack-report", 1, "shapes"]:
        sys.exit(f"{path} is not a version 1 report on shapes. Make one with `attention-pack bench --json`.")
    return report["machine"], [
        Case(case["name"], case["shape"], {row["backend"]: row for row in case["rows"] if row["status"] == "ok"})
        for case in report["cases"]
    ]


def targets(cases: Sequence[Case]) -> Iterator[Target]:
    plain = [case for case in cases if case.is_plain]
    square = [case for case in cases if case.is_main]
    wan = [case for case in square if case.name.startswith("wan")]

    def ratios(among: Sequence[Case], backend: str, *peers: str) -> dict[str, float | None]:
        return {case.name: case.ratio(backend, *peers) for case in among}

    over_flash = ratios(square, "fa2_triton", "sdpa_flash")
    known = [ratio for ratio in over_flash.values() if ratio]
    mean = statistics.geometric_mean(known) if known and len(known) == len(square) else None
    yield Target("`fa2_triton` over SDPA flash", 1.45, {"geometric mean": mean})
    yield Target("`fa2_triton` over SDPA flash, by shape", 1.0, over_flash)
    yield Target("`fa2_triton` over cuDNN", 0.95, ratios(wan, "fa2_triton", "sdpa_cudnn"))
    over_peers = ratios(square, "sage_triton", "sageattention", "comfy_kitchen")
    yield Target("`sage_triton` over the faster INT8 peer", 1.25, over_peers)
    errors = {
        case.name: _quotient(case.figure("sage_triton", "error"), case.figure("comfy_kitchen", "error"))
        for case in square
    }
    yield Target("`sage_triton`'s error over comfy-kitchen's", 1.0, errors, at_most=True)
    yield Target("`sage_triton_fp8` over cuDNN", 1.3, ratios(wan, "sage_triton_fp8", "sdpa_cudnn"))
    errors = {case.name: case.figure("sage_triton_fp8", "error") for case in plain}
    yield Target("`sage_triton_fp8`'s error", 0.04, errors, at_most=True)
    yield Target(
        "`sage_triton_32x16` over sageattention at 32×16", 1.2, ratios(square, "sage_triton_32x16", PEER_32X16)
    )
    for auto, precisions in (("auto", ("full",)), ("auto_quantized", ("full", "int8"))):
        others = [case for case in cases if not case.is_plain]
        for where, goal, among in (("", 1.03, plain), (", with masks or peaks", 1.05, others)):
            losses = {case.name: _quotient(1, case.ratio(auto, *_rivals(case, precisions))) for case in among}
            yield Target(f"`{auto}`'s time over the best in its race{where}", goal, losses, at_most=True)
    for backend, goal in MEMORY_TARGETS.items():
        sizes = {case.name: _quotient(case.figure(backend, "peak_bytes"), _query_bytes(case)) for case in square}
        yield Target(f"`{backend}`'s peak memory over Q", goal, sizes, at_most=True)
    for backend in MEMORY_TARGETS:
        for mostly, goal in ((False, 1.15), (True, 1.0)):
            padded = [case for case in cases if (share := case.shape["key_padding"]) and (share > 0.5) == mostly]
            costs = {case.name: _cost_over_plain(case, plain, backend) for case in padded}
            yield Target(
                f"`{backend}`'s time, {'most' if mostly else 'some'} keys masked, over none", goal, costs, True
            )


def corner_targets(cases: Sequence[Case]) -> Iterator[Target]:
    """For the calls off the beaten path."""
    plain = [case for case in cases if case.is_plain]
    for what, goal, among in (
        ("with a bias per key", 1.1, [case for case in cases if case.shape.get("mask") == "keybias"]),
        ("on peaked scores", 1.15, [case for case in cases if case.shape.get("peak")]),
    ):
        for backend in ("fa2_triton", "sage_triton"):
            costs = {case.name: _cost_over_plain(case, plain, backend) for case in among}
            yield Target(f"`{backend}`'s time {what}, over plain", goal, costs, at_most=True)
    wide = [case for case in plain if case.is_wide]
    for what, goal, among in (
        ("masks of pairs", 1.0, [case for case in cases if case.shape.get("mask", "keybias") != "keybias"]),
        ("heads of 384 and 512", 2.0, [case for case in wide if case.shape["head_size"] <= 512]),
        ("wider heads", 1.0, [case for case in wide if case.shape["head_size"] > 512]),
        ("few keys", 0.91, [case for case in plain if not (case.is_main or case.is_wide)]),
    ):
        yield Target(
            f"`fa2_triton` over SDPA, {what}", goal, {case.name: case.ratio("fa2_triton", "sdpa") for case in among}
        )
    errors = {case.name: _quotient(case.figure("fa2_triton", "error"), case.figure("sdpa", "error")) for case in wide}
    yield Target("`fa2_triton`'s error over SDPA's, wide heads", 2.0, errors, at_most=True)
    extra = {
        case.name: (peak - _query_bytes(case)) / 2**20
        for case in wide
        if (peak := case.figure("fa2_triton", "peak_bytes"))
    }
    yield Target("`fa2_triton`'s MiB beyond the output, wide heads", 256, extra, at_most=True)
    for backend, goal, names in (("fa2_triton", 1.0, ("flux", "sdxl")), ("sage_triton", 1.1, ("flux",))):
        ratios = {case.name: case.ratio(backend, "sdpa_cudnn") for case in cases if case.name in names}
        yield Target(f"`{backend}` over cuDNN, on images", goal, ratios)


def _quotient(above: float | None, below: float | None) -> float | None:
    return above / below if above is not None and below else None


def _rivals(case: Case, precisions: Sequence[str]) -> list[str]:
    chosen = (name for name, row in case.rows.items() if row["precision"] in precisions)
    return [name for name in chosen if name != PEER_32X16 and not name.startswith("auto")]


def _query_bytes(case: Case) -> int:
    shape = case.shape
    return shape["batch"] * shape["heads"] * shape["queries"] * shape["head_size"] * int(shape["dtype"][2:]) // 8


def _cost_over_plain(case: Case, plain: Sequence[Case], backend: str) -> float | None:
    sizes = ("batch", "heads", "queries", "keys", "head_size", "dtype")
    twin = next((each for each in plain if all(each.shape[size] == case.shape[size] for size in sizes)), None)
    return _quotient(case.figure(backend, "seconds"), twin.figure(backend, "seconds") if twin else None)


def speed_table(cases: Sequence[Case]) -> list[str]:
    """TFLOP/s; but microseconds for cross attention, where the launch is most of the cost."""

    def cell(case: Case, backend: str) -> str:
        if (row := case.rows.get(backend)) is None:
            return "–"
        return f"{row['tflops']:.0f}" if case.is_self_attention else f"{row['seconds'] * 1e6:.0f} µs"

    lines = [
        f"| TFLOP/s | {' | '.join(case.name for case in cases)} | largest error |",
        "|---|" + "--:|" * (len(cases) + 1),
    ]
    for backend in (*COLOURS, *TABLE_ONLY):
        if errors := [case.rows[backend]["error"] for case in cases if backend in case.rows]:
            lines.append(f"| `{backend}` | {' | '.join(cell(case, backend) for case in cases)} | {max(errors):.4f} |")
    return lines


def chart(title: str, cases: Sequence[Case]) -> str:
    shown = [case for case in cases if case.is_main]
    backends = [backend for backend in COLOURS if any(backend in case.rows for case in shown)]
    if not backends:
        sys.exit(f"There is nothing to chart: it takes a self-attention shape and one of {', '.join(COLOURS)}.")
    bar, margin, top, tallest = 20, 24, 90, 240
    group = bar * len(backends) + margin
    width, floor = max(margin + group * len(shown), 900), top + tallest
    fastest = max(case.figure(backend, "tflops") or 0 for case in shown for backend in backends)
    svg = ElementTree.Element("svg", xmlns="http://www.w3.org/2000/svg", viewBox=f"0 0 {width} {floor + 34}")
    svg.attrib.update({"font-family": "system-ui, sans-serif", "font-size": "13", "fill": "#20242a", "role": "img"})

    def add(tag: str, text: str | None = None, **attributes: float | str) -> None:
        values = {name.replace("_", "-"): str(value) for name, value in attributes.items()}
        ElementTree.SubElement(svg, tag, values).text = text

    add("title", title)
    add("rect", width="100%", height="100%", rx=8, fill="white")
    add("text", title, x=margin, y=28, font_size=16, font_weight=600)
    left = margin
    for backend in backends:
        add("rect", x=left, y=44, width=12, height=12, fill=COLOURS[backend])
        add("text", backend, x=left + 17, y=55)
        left += 36 + 7 * len(backend)
    for index, case in enumerate(shown):
        left = margin + index * group
        add("text", case.name, x=left + bar * len(backends) / 2, y=floor + 20, text_anchor="middle")
        for place, backend in enumerate(backends):
            if rate := case.figure(backend, "tflops"):
                x, height = left + place * bar, round(tallest * rate / fastest, 1)
                add("rect", x=x, y=round(floor - height, 1), width=bar - 2, height=height, fill=COLOURS[backend])
                add("text", f"{rate:.0f}", x=x + 9, y=round(floor - height - 4, 1), font_size=10, text_anchor="middle")
    ElementTree.indent(svg)
    return ElementTree.tostring(svg, encoding="unicode") + "\n"


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("report", type=Path, help="what `attention-pack bench --json` printed")
    parser.add_argument("--svg", type=Path, help="write the chart to this file")
    args = parser.parse_args(argv)
    machine, cases = read_report(args.report)
    lines = [", ".join(f"{label} {value}" for label, value in machine.items()), "", *speed_table(cases), ""]
    lines += ["| Target | Goal | Measured | Verdict |", "|---|---|---|---|"]
    lines += [each.line() for each in (*targets(cases), *corner_targets(cases))]
    sys.stdout.buffer.write("\n".join([*lines, ""]).encode())
    if args.svg:
        title = f"Self-attention on {machine['GPU']}, end to end, in TFLOP/s"
        args.svg.write_text(chart(title, cases), encoding="utf-8")


if __name__ == "__main__":
    main()
