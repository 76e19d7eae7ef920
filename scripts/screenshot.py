"""Shows a benchmark report in a real ComfyUI, once in each theme and node renderer, and saves the README's picture."""

from __future__ import annotations

import argparse
import io
import json
import tempfile
from pathlib import Path
from typing import Any

from environment import ROOT, reach_test_helpers

LOOKS = (("dark", False), ("light", True))  # the theme, and whether nodes are drawn by Vue
PAGE = {"viewport": {"width": 1000, "height": 1500}, "device_scale_factor": 1.5}
LEFT, TOP, WIDTH = 160, 200, 600  # of the node's body, clear of ComfyUI's toolbars
BORDER, TITLE = 24, 36

PLACE_NODE = """([left, top, width]) => {
    const node = LiteGraph.createNode("AttentionPackBenchmark");
    const { x, y } = app.canvas.canvas.getBoundingClientRect();
    node.pos = [left - x, top - y];
    node.setSize([width, node.size[1]]);
    app.graph.add(node);
    app.canvas.ds.reset();
}"""
# After the inputs are set, or the chart would be marked as out of date.
SHOW_REPORT = """report => {
    const [node] = app.graph.findNodesByType("AttentionPackBenchmark");
    node.properties.attention_pack_benchmark = report;
    node.onConnectionsChange();
}"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("report", type=Path, help="from the benchmark node, or from `attention-pack bench --json`")
    parser.add_argument("--output", type=Path, default=ROOT / "docs" / "images" / "benchmark.png")
    parser.add_argument("--shapes", nargs=2, metavar="NAME", help="the two to show; by default the first and the last")
    args = parser.parse_args()
    report = json.loads(args.report.read_bytes())
    names = [case["name"] for case in report["cases"]]
    shapes = args.shapes or [names[0], names[-1]]
    if not set(shapes) <= set(names):
        parser.error(f"the report's shapes are {', '.join(names)}")

    reach_test_helpers()
    from PIL import Image
    from playwright.sync_api import sync_playwright

    from sandbox.comfy_server import start_server
    from support.browser import Frontend, launch_chromium

    with tempfile.TemporaryDirectory() as base, start_server(Path(base)) as server, sync_playwright() as playwright:
        browser = launch_chromium(playwright)
        halves = zip(LOOKS, shapes, strict=True)
        tabs = [show(Frontend(browser, server, **PAGE), report, look, shape) for look, shape in halves]
        bottom = max(tab.cards.evaluate("card => card.getBoundingClientRect().bottom") for tab in tabs) + TITLE
        x, y = LEFT - BORDER, TOP - TITLE - BORDER
        clip = {"x": x, "y": y, "width": WIDTH + 2 * BORDER, "height": bottom + BORDER - y}
        left, right = (Image.open(io.BytesIO(tab.page.screenshot(clip=clip))) for tab in tabs)
    picture = Image.new("RGB", (left.width + right.width, left.height))
    picture.paste(left)
    picture.paste(right, (left.width, 0))
    args.output.parent.mkdir(parents=True, exist_ok=True)
    picture.save(args.output, optimize=True)


def show(frontend: Any, report: dict[str, Any], look: tuple[str, bool], shape: str) -> Any:
    names = [case["name"] for case in report["cases"]]
    frontend.look(*look)
    frontend.page.evaluate(PLACE_NODE, [LEFT, TOP, WIDTH])
    if report["kind"] == "shapes":
        frontend.set_inputs("AttentionPackBenchmark", shapes=", ".join(names))
    backends = ", ".join(sorted(row["backend"] for row in report["cases"][0]["rows"]))
    frontend.set_inputs("AttentionPackBenchmark", backends=backends, lowest_precision=report["lowest_precision"])
    frontend.page.evaluate(SHOW_REPORT, report)
    frontend.cards.locator(".ap-chart").wait_for()
    if len(names) > 1:
        tab = frontend.cards.get_by_role("button", name=shape, exact=True)
        tab.evaluate("tab => tab.onclick()")  # A real click would select the node.
    frontend.page.wait_for_timeout(2000)  # for the node to grow, and the theme to fade in
    return frontend


if __name__ == "__main__":
    main()
