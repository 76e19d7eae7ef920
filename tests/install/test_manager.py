"""The registry's package in custom_nodes, installed by ComfyUI Manager's own code and then loaded by a real server."""

import pytest

from sandbox.comfy_server import start_server
from sandbox.locations import comfyui_path
from sandbox.prompts import latent_of, relative_error, sampling_prompt
from support.installs import Environment, left_out_of_registry, output_of

pytestmark = pytest.mark.slow

FOLDER = "Attention Pack v0.1-é"
NODES = {"AttentionPackSelector", "AttentionPackBenchmark", "AttentionPackCapture", "AttentionPackDoctor"}
NODES |= {"AttentionPackVAESelector", "AttentionPackTextEncoderSelector"}
MANAGER_INSTALL = """
import sys
from comfy.cli_args import args
args.base_directory, clone = sys.argv[1:]
from comfyui_manager.common import cm_global
cm_global.pip_overrides, cm_global.pip_blacklist, cm_global.pip_downgrade_blacklist = {}, set(), []
from comfyui_manager.glob.manager_core import unified_manager
sys.exit(not unified_manager.execute_install_script(None, clone, instant_execution=True))
"""
# Python treats a module that is None in sys.modules as one that is not installed.
HIDE_TRITON = "import sys; sys.modules['triton'] = None"


@pytest.fixture(scope="module")
def base(repository, tmp_path_factory):
    folder = tmp_path_factory.mktemp("comfyui")
    pack = folder / "custom_nodes" / FOLDER
    output_of("git", "clone", repository, pack)
    for name in left_out_of_registry(pack):
        (pack / name).unlink()
    return folder


def test_manager_installs_it_and_changes_no_package(base, tmp_path):
    environment = Environment(tmp_path / "environment", inherit=True)
    settings = base / "user" / "__manager" / "config.ini"
    settings.parent.mkdir(parents=True)
    settings.write_text("[default]\nuse_uv = false\nnetwork_mode = offline\n")  # uv cannot see inherited packages.
    comfyui = str(comfyui_path())
    printed = environment.python(
        "-c", MANAGER_INSTALL, base, base / "custom_nodes" / FOLDER, PYTHONPATH=comfyui, COMFYUI_PATH=comfyui
    )
    assert "'install', 'safetensors'" in printed
    assert "Attention Pack: Triton is installed, and stays as it is." in printed
    assert not environment.own_packages()


def test_the_kernels_run_from_a_folder_of_any_name(base):
    with start_server(base, folder=FOLDER) as server:
        assert {name for name in server.get("/object_info") if name.startswith("AttentionPack")} == NODES
        result = server.run(sampling_prompt("flux", {"backend": "fa2_triton", "strict": True}, steps=1))
    assert result.of("attention_pack.ran")[0]["calls"] == {"fa2_triton": 2}


def test_with_no_triton_and_no_gpu_it_loads_and_sdpa_serves(base, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(HIDE_TRITON)
    with start_server(base, {"PYTHONPATH": str(tmp_path)}, folder=FOLDER) as server:
        offered = server.get("/object_info/AttentionPackSelector")["AttentionPackSelector"]["input"]["required"]
        unpatched = server.run(sampling_prompt("flux"))
        results = [server.run(sampling_prompt("flux", {"backend": name})) for name in ("sdpa", "sage_triton", "auto")]

    assert "sage_triton" in offered["backend"][1]["options"]
    sdpa, sage, auto = (result.of("attention_pack.ran")[0] for result in results)
    assert sdpa["calls"] == {"sdpa": 4}
    assert sage["calls"] == {"comfyui": 4}  # On a CPU, fallback ends at ComfyUI's own attention.
    assert "Triton" in sage["notes"][0]
    assert auto["calls"] in (sdpa["calls"], sage["calls"])
    assert all(relative_error(latent_of(result), latent_of(unpatched)) < 5e-3 for result in results)
