import subprocess
import sys
from xml.etree import ElementTree

from attention_pack.tools.benchmark.report import Case, Report
from attention_pack.tools.harness.lineup import precision_of
from attention_pack.tools.harness.row import Row
from attention_pack.tools.harness.shapes import parse_shapes
from sandbox.locations import ROOT


def case(name, **milliseconds):
    (shape,) = parse_shapes([name])
    figures = {"error": 0.01, "peak_bytes": 1.5 * shape.query_bytes}
    rows = [
        Row(backend, precision_of(backend), seconds=time / 1e3, tflops=shape.flops / time / 1e9, **figures)
        for backend, time in milliseconds.items()
    ]
    return Case(name, "", rows, shape.sizes())


def figures(*arguments):
    command = [sys.executable, ROOT / "scripts" / "bench_figures.py", *arguments]
    return subprocess.run(command, capture_output=True, encoding="utf-8")


def test_ratios_verdicts_table_and_chart(tmp_path):
    cases = [
        case("flux", sdpa_flash=1, fa2_triton=0.5, sageattention=1, comfy_kitchen=0.6, sage_triton=0.4, auto=0.6),
        case("wan-480p", sdpa_flash=16, sdpa_cudnn=9, fa2_triton=10, comfy_kitchen=11, sage_triton=10, auto=9),
        case("flux:pad10", fa2_triton=0.55),
        case("sdxl-cross", fa2_triton=0.02),
        case("flux:keybias", fa2_triton=0.6),
        case("vae", fa2_triton=1, sdpa=3),
    ]
    cases[1].row("sdpa_cudnn").reject("wrong", "")
    (path := tmp_path / "bench.json").write_text(Report("shapes", {"GPU": "A <B>"}, cases).as_json(), "utf-16")

    lines = figures(path, "--svg", tmp_path / "chart.svg").stdout.splitlines()

    assert "| `fa2_triton` | 522 | 659 | 474 | 20 µs | 435 | 550 | 0.0100 |" in lines
    assert "| `fa2_triton` over SDPA flash | ≥ 1.45 | geometric mean 1.789 | met |" in lines
    assert "| `fa2_triton` over cuDNN | ≥ 0.95 |  | not measured |" in lines
    assert (
        "| `sage_triton` over the faster INT8 peer | ≥ 1.25 | flux 1.500, wan-480p 1.100 | missed: wan-480p |" in lines
    )
    assert "| `fa2_triton`'s time, some keys masked, over none | ≤ 1.15 | flux:pad10 1.100 | met |" in lines
    assert "| `sage_triton`'s peak memory over Q | ≤ 1.6 | flux 1.500, wan-480p 1.500 | met |" in lines
    assert any("best in its race | ≤ 1.03 | flux 1.200, wan-480p 0.900 | missed: flux" in line for line in lines)
    assert (
        "| `fa2_triton`'s time with a bias per key, over plain | ≤ 1.1 | flux:keybias 1.200 | missed: flux:keybias |"
        in lines
    )
    assert "| `fa2_triton` over SDPA, heads of 384 and 512 | ≥ 2.0 | vae 3.000 | met |" in lines
    labels = {element.text for element in ElementTree.parse(tmp_path / "chart.svg").iter()}
    assert {"flux", "522", "659", "sage_triton"} <= labels


def test_a_foreign_file_is_named(tmp_path):
    (tmp_path / "a.json").write_text("[]")
    assert "is not a version 1 report" in figures(tmp_path / "a.json").stderr
