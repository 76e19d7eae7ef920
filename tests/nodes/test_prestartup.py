"""--use-sage-attention on a real server that has no sageattention."""

import pytest

from sandbox.comfy_server import start_server
from sandbox.prompts import latent_of, relative_error, sampling_prompt

NO_SAGEATTENTION = """
from importlib.machinery import PathFinder
find_spec = PathFinder.find_spec
PathFinder.find_spec = lambda name, *rest: None if name == "sageattention" else find_spec(name, *rest)
"""


@pytest.mark.slow
def test_the_flag_runs_the_packs_kernel_under_the_nodes_own_guard(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(NO_SAGEATTENTION)
    environment = {"PYTHONPATH": str(tmp_path), "ATTENTION_PACK_SAGE": "1"}
    with start_server(tmp_path / "comfy", environment, flags=["--use-sage-attention"]) as server:
        exact = latent_of(server.run(sampling_prompt("flux", {"backend": "sdpa"})))
        named = latent_of(server.run(sampling_prompt("flux", {"backend": "sage_triton", "strict": True})))
        by_flag = latent_of(server.run(sampling_prompt("flux")))
        assert relative_error(by_flag, named) == 0 < relative_error(by_flag, exact)

        spoiled = sampling_prompt("wan", fault={"backend": "sage_triton", "fault": "zeros"})
        server.run(spoiled)
        assert {row["backend"] for row in server.get("/attention_pack/status")["set_aside"]} == {"sage_triton"}
        assert "Torch already imported" not in server.log()
