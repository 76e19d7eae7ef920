"""Drives ComfyUI's real frontend in Chromium."""

import contextlib
import os
import re
import shutil
import time
import uuid
from urllib.parse import urlsplit

from playwright.sync_api import expect

from sandbox.comfy_server import PACK_FOLDER, PROMPT_SECONDS

BROWSERS = ("chromium", "chromium-browser", "google-chrome", "chrome", "msedge")
QUIET_FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]
TIMEOUT_MS = 90_000
SETTINGS = {
    "Comfy.TutorialCompleted": False,  # A first visit starts blank. Later ones open a workflow that wants downloads.
    "Comfy.ColorPalette": "dark",
    "Comfy.VueNodes.Enabled": False,
    "Comfy.Window.UnloadConfirmation": False,
    "Comfy.Minimap.Visible": False,
    "Comfy.Graph.CanvasInfo": False,
    "Comfy.RightSidePanel.IsOpen": False,
    "Comfy.Locale": "en",
    "AttentionPack.AlwaysOn": "off",
}
NO_MODEL = "Benchmark without a model"
ON_CHECKPOINT = "Benchmark on a checkpoint"
TEXT_TO_IMAGE = "Text to image with the selector"
expect.set_options(timeout=TIMEOUT_MS)


def launch_chromium(playwright):
    path = os.environ.get("ATTENTION_PACK_CHROMIUM") or next(filter(None, map(shutil.which, BROWSERS)), None)
    if not path:
        raise FileNotFoundError("The browser tests need Chromium on PATH, or its path in ATTENTION_PACK_CHROMIUM.")
    return playwright.chromium.launch(executable_path=path, args=QUIET_FLAGS)


class Frontend:
    """One browser tab on a ComfyUI server. `console` collects its errors and warnings as (text, source URL)."""

    def __init__(self, browser, server, *, with_pack=True, **page_options):
        self.server = server
        self.console = []
        server.post("/settings", SETTINGS)
        self.page = browser.new_page(**{"viewport": {"width": 1600, "height": 1000}, **page_options})
        self.page.set_default_timeout(TIMEOUT_MS)
        self.page.on("pageerror", lambda error: self.console.append((error.stack or error.message, "")))
        self.page.on("console", self._keep_complaint)
        self.page.route(lambda url: urlsplit(url).netloc != urlsplit(server.url).netloc, lambda route: route.abort())
        if not with_pack:
            others = [path for path in server.get("/extensions") if PACK_FOLDER not in path]
            self.page.route("**/api/extensions", lambda route: route.fulfill(json=others))
        self.load()
        self._leave_welcome()

    def _leave_welcome(self):
        """A first visit opens on the template browser, or in newer frontends on a start screen."""
        way_out = self.page.get_by_role("button", name=re.compile("^(Close dialog|Empty workflow)"))
        way_out.click()
        expect(way_out).to_have_count(0)

    def _keep_complaint(self, message):
        if message.type in ("error", "warning"):
            text = re.sub(r"\d+\.\d+%", "N%", message.text.partition("\n")[0])  # Stacks and layout figures vary.
            self.console.append((text, message.location["url"]))

    def load(self):
        self.page.goto(self.server.url)
        self.page.wait_for_function("() => window.app?.extensionManager?.workflow.activeWorkflow", polling=250)
        expect(self.page.locator(".p-blockui-mask, #splash-loader")).to_have_count(0)

    def look(self, theme, vue_nodes):
        self.page.evaluate(
            """async ([theme, vueNodes]) => {
                await app.extensionManager.setting.set("Comfy.ColorPalette", theme);
                await app.extensionManager.setting.set("Comfy.VueNodes.Enabled", vueNodes);
            }""",
            [theme, vue_nodes],
        )

    def command(self, name):
        self.page.evaluate("name => app.extensionManager.command.execute(name)", name)

    def browse_templates(self):
        self.command("Comfy.BrowseTemplates")
        self.page.get_by_role("dialog").get_by_text(PACK_FOLDER, exact=True).first.click()

    def open_template(self, name):
        self.browse_templates()
        self.page.get_by_test_id(f"template-workflow-{name}").click()
        self.wait_for_workflow(name)
        expect(self.page.get_by_role("dialog")).to_have_count(0)

    def open_small(self, name):
        """A template for a checkpoint, cut to what the interpreted kernels sample in seconds."""
        self.open_template(name)
        self.set_inputs("EmptyLatentImage", width=64, height=64)
        self.set_inputs("KSampler" if name == TEXT_TO_IMAGE else "AttentionPackBenchmark", steps=2)

    def save(self, name):
        self.page.evaluate("() => { app.extensionManager.command.execute('Comfy.SaveWorkflowAs') }")
        field = self.page.get_by_role("dialog").get_by_role("textbox")
        field.fill(name)
        with self.page.expect_response(lambda response: response.request.method == "POST" and name in response.url):
            field.press("Enter")
        return self.server.get(f"/userdata/workflows%2F{name}.json")

    def switch_to(self, name):
        self.page.locator(".workflow-tab", has_text=name).click()
        self.wait_for_workflow(name)

    def wait_for_workflow(self, name):
        active = "name => app.extensionManager.workflow.activeWorkflow.filename.startsWith(name)"
        self.page.wait_for_function(active, arg=name, polling=250)

    def open_workflow(self, workflow):
        self.page.evaluate("async workflow => { await app.loadGraphData(workflow) }", workflow)

    def workflow(self):
        return self.page.evaluate("async () => JSON.parse(JSON.stringify((await app.graphToPrompt()).workflow))")

    def prompt(self):
        return self.page.evaluate("async () => (await app.graphToPrompt()).output")

    def add_node(self, kind, position=(300, 150)):
        return self.page.evaluate(
            """([kind, position]) => {
                const node = LiteGraph.createNode(kind);
                node.pos = position;
                app.graph.add(node);
                return node.id;
            }""",
            [kind, position],
        )

    def connect(self, source, output, target, name):
        """Link two nodes, each named by its type."""
        linked = self.page.evaluate(
            """([source, output, target, name]) => {
                const [from, to] = [source, target].map((kind) => app.graph.findNodesByType(kind)[0]);
                return Boolean(from.connect(output, to, to.findInputSlot(name)));
            }""",
            [source, output, target, name],
        )
        assert linked, f"{source} does not plug into {target}.{name}"

    def set_inputs(self, kind, **values):
        self.page.evaluate(
            """([kind, values]) => {
                const [node] = app.graph.findNodesByType(kind);
                for (const [name, value] of Object.entries(values)) {
                    const widget = node.widgets.find((widget) => widget.name === name);
                    widget.value = value;
                    widget.callback?.(value);
                }
            }""",
            [kind, values],
        )

    def run(self):
        self.press_run()
        return self.outputs()

    def press_run(self):
        self.page.evaluate(
            """() => {
                window.runEnding = null;
                for (const kind of ["execution_success", "execution_error", "execution_interrupted"]) {
                    app.api.addEventListener(kind, ({ detail }) => (window.runEnding = [kind, detail]), { once: true });
                }
            }"""
        )
        with self.page.expect_response("**/api/prompt") as queued:
            self.page.get_by_test_id("queue-button").click()
        assert queued.value.ok, queued.value.text()

    def outputs(self):
        """Waits until the workflow has succeeded."""
        ending = self.page.wait_for_function("() => window.runEnding", polling=250, timeout=PROMPT_SECONDS * 1000)
        kind, detail = ending.json_value()
        assert kind == "execution_success", detail
        return self.server.get(f"/history/{detail['prompt_id']}")[detail["prompt_id"]]["outputs"]

    def plant_event(self, kind, **detail):
        """An event as if from the server: for text that no real run gives."""
        self.page.evaluate("([kind, detail]) => app.api.dispatchCustomEvent(kind, detail)", [kind, detail])

    def plant_result(self, node_id, value):
        """The workflow on screen is queued as if with the server, and one node gets a result."""
        job, node_id = uuid.uuid4().hex, str(node_id)
        self.page.route("**/api/prompt", lambda route: route.fulfill(json={"prompt_id": job}), times=1)
        self.page.evaluate("async () => { await app.api.queuePrompt(0, { output: {}, workflow: {} }) }")
        nodes = {node_id: {"value": value, "made_by": [node_id], "cached": False}}
        self.plant_event("attention_pack.results", prompt_id=job, revision=1, ended=True, nodes=nodes)

    def alter_status(self, alter):
        """From now on, `alter` edits the server's real status before the page sees it."""

        def answer(route):
            status = route.fetch().json()
            alter(status)
            route.fulfill(json=status)

        self.page.route("**/attention_pack/status", answer)

    @contextlib.contextmanager
    def late_answer(self, route, answer):
        """The next request to `route` gets `answer`, but only as the block ends. Yields a wait for that request."""
        held = []
        self.page.route(f"**{route}", lambda request: held.append(request), times=1)

        def wait_until_asked():
            deadline = time.monotonic() + TIMEOUT_MS / 1000
            while not held:
                assert time.monotonic() < deadline, f"The page never asked for {route}"
                self.settle()

        yield wait_until_asked
        with self.page.expect_request_finished(lambda request: request == held[0].request):
            held[0].fulfill(json=answer)
        self.settle()

    def open_panel(self):
        self.command("Workspace.ToggleSidebarTab.attention-pack")
        return self.page.locator(".ap-panel")

    def last_run(self):
        """What the selector says each backend took."""
        shown = self.page.locator(".ap-last-run")
        expect(shown).to_be_visible()
        return dict(line.locator("> *").all_inner_texts() for line in shown.locator(".ap-spread").all())

    def on_node(self, kind, body):
        """Runs JavaScript with `node` as the first node of that type."""
        return self.page.evaluate(f"kind => {{ const [node] = app.graph.findNodesByType(kind); {body} }}", kind)

    def end_edit(self):
        """ComfyUI looks for changes whenever a mouse button is let go."""
        self.settle()
        self.page.evaluate("() => window.dispatchEvent(new MouseEvent('mouseup'))")

    def settle(self):
        for _ in range(4):
            self.page.evaluate("() => new Promise((drawn) => requestAnimationFrame(drawn))")

    def download(self, label):
        with self.page.expect_download() as download:
            self.cards.get_by_role("button", name=label, exact=True).dispatch_event("click")
        return download.value.path().read_text(encoding="utf-8")

    @property
    def cards(self):
        """The pack's displays inside nodes."""
        return self.page.locator(".ap-card:visible")

    @property
    def toasts(self):
        return self.page.locator(".p-toast-message, [data-toast-kind]")  # in older frontends, and in newer ones
