"""The switch for the pack's `sageattention`, on a real server that lacks that package."""

import pytest

from attention_pack.integrations.sageattention import SETTING_ID
from attention_pack.nodes.settings import always_on_setting
from sandbox.comfy_server import PromptError, start_server
from sandbox.prompts import own_sampler_prompt

WITHOUT_THE_PACKAGE = """
from importlib.machinery import PathFinder
find_spec = PathFinder.find_spec
PathFinder.find_spec = lambda name, *rest: None if name == "sageattention" else find_spec(name, *rest)
"""


@pytest.mark.slow
def test_it_holds_from_the_next_workflow_and_always_on_counts_its_calls_under_their_backend(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(WITHOUT_THE_PACKAGE)
    prompt = own_sampler_prompt(sage=True)
    with start_server(tmp_path / "comfy", {"PYTHONPATH": str(tmp_path)}) as server:
        off = {"on": False, "installed": False, "locked": None, "awaits_restart": False}
        assert server.get("/attention_pack/sage") == off
        with pytest.raises(PromptError, match="No module named 'sageattention'"):
            server.run(prompt)

        server.post("/settings", {SETTING_ID: True, always_on_setting.SETTING_ID: "sdpa_math"})
        assert server.get("/attention_pack/sage") == off | {"on": True, "awaits_restart": True}
        server.run(prompt)
        [part] = server.get("/attention_pack/always_on")["last_run"]["parts"].values()
        assert part["calls"] == {"sdpa_math": 4, "sage_triton": 1}

        server.post("/settings", {SETTING_ID: False, always_on_setting.SETTING_ID: "off"})
        with pytest.raises(PromptError, match="No module named 'sageattention'"):
            server.run(prompt)
