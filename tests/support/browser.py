"""Drives ComfyUI's real frontend in Chromium."""

import os
import shutil
from urllib.parse import urlsplit

from playwright.sync_api import expect

from .comfy_server import PACK_FOLDER

BROWSERS = ("chromium", "chromium-browser", "google-chrome", "chrome", "msedge")
QUIET_FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]
TIMEOUT_MS = 240_000
SETTINGS = {
    "Comfy.TutorialCompleted": True,
    "Comfy.Workflow.ShowMissingModelsWarning": False,
    "Comfy.Window.UnloadConfirmation": False,
    "Comfy.Minimap.Visible": False,
    "Comfy.Locale": "en",
}
expect.set_options(timeout=TIMEOUT_MS)


def launch_chromium(playwright):
    path = os.environ.get("ATTENTION_PACK_CHROMIUM") or next(filter(None, map(shutil.which, BROWSERS)), None)
    if not path:
        raise FileNotFoundError("The browser tests need Chromium on PATH, or its path in ATTENTION_PACK_CHROMIUM.")
    return playwright.chromium.launch(executable_path=path, args=QUIET_FLAGS)


class Frontend:
    """One browser tab on a ComfyUI server. `console` collects its errors and warnings as (text, source URL)."""

    def __init__(self, browser, server, **page_options):
        self.server = server
        self.console = []
        server.post("/settings", SETTINGS)
        self.page = browser.new_page(**{"viewport": {"width": 1600, "height": 1000}, **page_options})
        self.page.set_default_timeout(TIMEOUT_MS)
        self.page.on("pageerror", lambda error: self.console.append((error.stack or error.message, "")))
        self.page.on("console", self._keep_complaint)
        self.page.route(lambda url: urlsplit(url).netloc != urlsplit(server.url).netloc, lambda route: route.abort())
        self.load()

    def _keep_complaint(self, message):
        if message.type in ("error", "warning"):
            self.console.append((message.text, message.location["url"]))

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
        self.page.wait_for_function(
            "name => app.extensionManager.workflow.activeWorkflow.filename.startsWith(name)", arg=name, polling=250
        )
        expect(self.page.get_by_role("dialog")).to_have_count(0)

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
        """Press Run, and wait until the workflow has succeeded."""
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
        kind, detail = self.page.wait_for_function("() => window.runEnding", polling=250).json_value()
        assert kind == "execution_success", detail
        return self.server.get(f"/history/{detail['prompt_id']}")[detail["prompt_id"]]["outputs"]

    def open_panel(self):
        self.command("Workspace.ToggleSidebarTab.attention-pack")
        return self.page.locator(".ap-panel")

    @property
    def cards(self):
        """The pack's displays inside nodes."""
        return self.page.locator(".ap-card:visible")

    @property
    def toasts(self):
        return self.page.get_by_role("alert")
