"""Edits and runs a workflow at random, and after each move holds the selector's display against ComfyUI's prompt."""

import random

from playwright.sync_api import expect

from .browser import TEXT_TO_IMAGE

SELECTOR = "AttentionPackSelector"
CALLS_PER_STEP = 4
FIND = """(kind) => [app.graph.rootGraph, ...app.graph.rootGraph.nodes.map((node) => node.subgraph).filter(Boolean)]
    .flatMap((graph) => graph.nodes).find(({ type }) => type === kind)"""


def edit_and_run_at_random(tab, seed, moves):
    chance, done, ran = random.Random(seed), [], set()
    tab.open_small(TEXT_TO_IMAGE)
    tab.set_inputs(SELECTOR, backend="sdpa")
    tab.set_inputs("KSampler", control_after_generate="fixed" if seed % 2 else "randomize")
    tab.end_edit()

    def on(kind, body):
        tab.page.evaluate(f"kind => {{ const node = ({FIND})(kind); {body} }}", kind)

    def flip(kind, name, first, second):
        widget = f"node.widgets.find(({{ name }}) => name === '{name}')"
        on(kind, f"{widget}.value = {widget}.value === {first!r} ? {second!r} : {first!r}")

    def run(reloading=False):
        inputs = _inputs(tab)
        tab.press_run()
        if reloading:
            tab.load()
        else:
            tab.page.wait_for_function("() => window.runEnding", polling=250)
        ran.add(inputs)

    def nest(kind):
        unpack = "app.graph.unpackSubgraph(app.graph.nodes.find(({ subgraph }) => subgraph === node.graph))"
        on(kind, f"node.graph.isRootGraph ? app.graph.convertToSubgraph(new Set([node])) : {unpack}")

    def save_as():
        tab.save(f"random-{seed}-{len(done)}")

    def run_and_reload():
        save_as()
        run(reloading=True)

    ways = {
        "run": run,
        "backend": lambda: flip(SELECTOR, "backend", "sdpa", "sdpa_math"),
        "steps": lambda: flip("KSampler", "steps", 2, 3),
        "bad tile": lambda: flip(SELECTOR, "block_m", 0, 64),
        "bypass": lambda: on(SELECTOR, "node.mode = 4 - node.mode"),
        "nest the selector": lambda: nest(SELECTOR),
        "nest the sampler": lambda: nest("KSampler"),
        "save as": save_as,
        "run and reload": run_and_reload,
    }
    again = []  # An edit that spoils the run is soon taken back.
    for move in ["run", *chance.choices(list(ways), [4, 3, 2, 1, 1, 2, 2, 1, 0.5], k=moves)]:
        for each in (move, *again):
            done.append(each)
            ways[each]()
            tab.end_edit()
            _expect_display(tab, ran, f"seed {seed}, after {done}")
        again = [move] * (move in ("bad tile", "bypass"))


def _inputs(tab):
    """None while the selector is bypassed. A bad tile stops the run before the sampler."""
    by_type = {node["class_type"]: node["inputs"] for node in tab.prompt().values()}
    selector = by_type.get(SELECTOR)
    return selector and (selector["backend"], None if selector["block_m"] else by_type["KSampler"]["steps"])


def _expect_display(tab, ran, history):
    inputs, words = _inputs(tab), None
    if inputs and inputs in ran:
        backend, steps = inputs
        words = f"{backend}{CALLS_PER_STEP * steps} calls" if steps else "A hand-set tile also needs"
    nested = tab.page.evaluate(f"kind => !({FIND})(kind).graph.isRootGraph", SELECTOR)
    if nested:
        tab.page.evaluate(f"kind => {{ app.canvas.setGraph(({FIND})(kind).graph) }}", SELECTOR)
    expect(tab.page.locator(".ap-card"), history).to_contain_text("works here")
    shown = tab.page.locator(".ap-last-run")
    if words:
        expect(shown, history).to_contain_text(f"Last run{words}")
    else:
        expect(shown, history).to_have_count(0)
    if nested:
        tab.page.evaluate("() => { app.canvas.setGraph(app.graph.rootGraph) }")
