"""The one ComfyUI server that a test session shares."""

import pytest

from sandbox.comfy_server import start_server


@pytest.fixture(scope="session")
def comfy_server(tmp_path_factory):
    with start_server(tmp_path_factory.mktemp("comfyui")) as server:
        yield server
