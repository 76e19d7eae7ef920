"""Both themes in both node renderers: the text can be read, and stays inside its node."""

import re

import pytest
from playwright.sync_api import expect

READABLE_CONTRAST = 4.5  # WCAG AA for small text
TEXT_COLOURS = {"dark": "rgb(255, 255, 255)", "light": re.compile(r"rgb\(\d\d, \d\d, \d\d\)")}

FAINTEST_TEXT = """() => {
    const paint = new OffscreenCanvas(1, 1).getContext("2d", { willReadFrequently: true });
    const luminance = (colours) => {
        for (const colour of ["white", ...colours]) {
            paint.fillStyle = colour;
            paint.fillRect(0, 0, 1, 1);
        }
        const [r, g, b] = [...paint.getImageData(0, 0, 1, 1).data].map((v) => ((v / 255 + 0.055) / 1.055) ** 2.4);
        return 0.2126 * r + 0.7152 * g + 0.0722 * b + 0.05;
    };
    const backgrounds = (e) => (e ? [...backgrounds(e.parentElement), getComputedStyle(e).backgroundColor] : []);
    return [...document.querySelectorAll(".ap-root *")]
        .filter((e) => e.checkVisibility() && [...e.childNodes].some((child) => child.nodeType === Node.TEXT_NODE))
        .map((e) => {
            const ratio = luminance([...backgrounds(e), getComputedStyle(e).color]) / luminance(backgrounds(e));
            return [Math.max(ratio, 1 / ratio), e.textContent];
        })
        .sort(([a], [b]) => a - b)[0];
}"""

CONTENT_FITS = """() => [...document.querySelectorAll(".ap-card")].every((card) => {
    const holder = card.closest(".dom-widget, .lg-node");
    const fits = card.getBoundingClientRect().bottom <= holder.getBoundingClientRect().bottom + 1;
    return fits && card.scrollWidth <= card.clientWidth;
})"""


@pytest.mark.parametrize("vue_nodes", [False, True], ids=["canvas", "vue"])
def test_it_reads_well(frontend, saved_workflow, vue_nodes):
    frontend.look("dark", vue_nodes)
    frontend.open_workflow(saved_workflow)
    selector = frontend.add_node("AttentionPackSelector", (0, 330))
    doctor = frontend.add_node("AttentionPackDoctor", (1000, 0))
    frontend.set_inputs("AttentionPackSelector", cross_backend="flash_ck")
    frontend.plant_result(selector, {"calls": {"sdpa": 8}, "notes": ["unbroken" * 30]})
    fault = {"severity": "error", "title": "A fault", "cause": "Why.", "fix": "Run:", "commands": ["unbroken" * 30]}
    report = {"facts": {"GPU": "none"}, "findings": [fault], "backends": [], "text": ""}
    frontend.plant_result(doctor, report)
    expect(frontend.open_panel()).to_contain_text("backends work here")
    frontend.command("Comfy.Canvas.FitView")
    expect(frontend.page.locator(".lg-node .ap-card" if vue_nodes else ".dom-widget .ap-card")).to_have_count(3)
    expect(frontend.cards).to_have_count(3)
    expect(frontend.cards.filter(has_text="unbroken")).to_have_count(2)

    frontend.page.wait_for_function(CONTENT_FITS)
    frontend.page.locator(".ap-fold").evaluate_all("folds => folds.forEach((fold) => (fold.open = true))")
    frontend.page.wait_for_function(CONTENT_FITS)
    for theme in TEXT_COLOURS:
        frontend.look(theme, vue_nodes)
        expect(frontend.page.locator(".ap-panel")).to_have_css("color", TEXT_COLOURS[theme])
        contrast, text = frontend.page.evaluate(FAINTEST_TEXT)
        assert contrast >= READABLE_CONTRAST, (theme, text)


def test_the_chart_keeps_its_width_beside_the_parameter_panel_and_lets_the_wheel_zoom(frontend, saved_workflow):
    frontend.open_workflow(saved_workflow)
    frontend.page.evaluate("() => app.extensionManager.setting.set('Comfy.RightSidePanel.IsOpen', true)")
    frontend.cards.get_by_role("button", name="sdxl").click()  # which selects the node
    expect(frontend.page.get_by_test_id("properties-panel")).to_contain_text("lowest_precision")

    scale = frontend.page.evaluate("() => app.canvas.ds.scale")
    frontend.page.mouse.wheel(0, 120)
    frontend.page.wait_for_function("before => app.canvas.ds.scale < before", arg=scale)
    frontend.page.evaluate("() => new Promise((drawn) => requestAnimationFrame(() => requestAnimationFrame(drawn)))")
    assert frontend.cards.evaluate("card => card.offsetWidth") > 0.9 * saved_workflow["nodes"][0]["size"][0]
