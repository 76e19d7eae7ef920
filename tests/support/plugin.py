"""Loads the checkout as `attention_pack`, and keeps every test away from the user's stored state."""

import importlib
import os
import runpy
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).resolve().parents[2]
HAS_GPU = torch.cuda.is_available()
# Each starts a server, a browser, a compiler, a build or a child that imports torch.
SLOW_FIXTURES = {"browser", "build", "comfy_server", "compiling", "plant", "repository", "server", "worker"}

if not HAS_GPU:
    os.environ.setdefault("TRITON_INTERPRET", "1")
runpy.run_path(str(ROOT / "__main__.py"))["load_package"]()


def pytest_collect_directory(path, parent):
    # As a package, the root would be imported a second time under its folder's name.
    return pytest.Dir.from_parent(parent, path=path) if path == ROOT else None


@pytest.hookimpl(tryfirst=True)  # before -m picks by marks
def pytest_collection_modifyitems(items):
    for item in items:
        if not SLOW_FIXTURES.isdisjoint(item.fixturenames):
            item.add_marker(pytest.mark.slow)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not HAS_GPU:
        pytest.skip("needs a GPU")


@pytest.fixture(autouse=True)
def pack_home(tmp_path_factory, monkeypatch):
    home = tmp_path_factory.mktemp("home")
    monkeypatch.setenv("ATTENTION_PACK_HOME", str(home))
    importlib.import_module("attention_pack.attention_backends.status").forget()
    return home


@pytest.fixture(autouse=True)
def _seeded():
    """A test that draws without a generator gets the same numbers in every run, whatever ran before it."""
    torch.manual_seed(0)


@pytest.fixture
def device():
    """Where the bundled kernels run: the GPU if there is one, else the CPU under Triton's interpreter."""
    return torch.device("cuda", 0) if HAS_GPU else torch.device("cpu")
