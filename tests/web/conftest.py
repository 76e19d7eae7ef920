import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from playwright.sync_api import sync_playwright

from sandbox.comfy_server import PACK_FOLDER, start_server
from support.browser import Frontend, launch_chromium

NEWEST_FRONTEND = "comfyui-frontend-package==1.62.3"


@pytest.fixture(scope="package")
def server(request, tmp_path_factory):
    """Not the shared one: these tests tune it, and set its backends aside.

    It serves the frontend that ComfyUI pins, unless a test or ATTENTION_PACK_FRONTEND asks for "newest".
    """
    frontend = None
    if getattr(request, "param", os.environ.get("ATTENTION_PACK_FRONTEND")) == "newest":
        folder = tmp_path_factory.mktemp("frontend")
        install = ["install", "--quiet", "--no-deps", "--target", str(folder), NEWEST_FRONTEND]
        subprocess.run([sys.executable, "-m", "pip", *install], check=True)
        frontend = folder / "comfyui_frontend_package" / "static"
    with start_server(tmp_path_factory.mktemp("comfyui"), frontend=frontend) as started:
        yield started


@pytest.fixture(scope="package")
def browser():
    with sync_playwright() as playwright:
        yield launch_chromium(playwright)


@pytest.fixture(scope="package")
def comfyui_own_complaints(browser, server):
    """What ComfyUI's page logs with the pack's scripts left out, such as a 404 for the optional user.css."""
    bare = Frontend(browser, server, with_pack=False)
    bare.command("Workspace.ToggleSidebarTab.workflows")
    bare.browse_templates()
    bare.page.close()
    return {(text, url) for text, url in bare.console if PACK_FOLDER not in text + url}


@pytest.fixture
def frontend(browser, server, comfyui_own_complaints):
    """A new browser tab. Every test that takes it also checks for a clean console."""
    tab = Frontend(browser, server)
    yield tab
    tab.page.close()
    assert [complaint for complaint in tab.console if complaint not in comfyui_own_complaints] == []


@pytest.fixture
def saved_workflow():
    """A workflow as the first release saved it, with a benchmark's report inside."""
    return json.loads((Path(__file__).parent / "samples" / "workflow-v1.json").read_text(encoding="utf-8"))
