"""ComfyUI's start is spared what is slow: Triton, the optional backends, and registering custom ops."""

import json
import os
import sys

from sandbox.locations import ROOT
from support.installs import output_of

LOAD = """
import asyncio, json, sys
import sandbox.comfyui, comfy.cli_args
comfy.cli_args.args.base_directory = sys.argv[2]
import nodes, torch
from torch._library.custom_ops import OPDEFS
modules, ops = set(sys.modules), set(OPDEFS)
assert asyncio.run(nodes.load_custom_node(sys.argv[1]))
print(json.dumps([sorted(set(sys.modules) - modules), sorted(set(OPDEFS) - ops)]))
"""


def test_loading_imports_no_kernel_or_outside_package_and_registers_no_op(tmp_path):
    variables = {**os.environ, "PYTHONPATH": os.pathsep.join([str(ROOT / "scripts"), os.environ.get("PYTHONPATH", "")])}
    printed = output_of(sys.executable, "-c", LOAD, ROOT, tmp_path, cwd=tmp_path, env=variables)
    modules, ops = json.loads(printed.splitlines()[-1])

    pack = str(ROOT).replace(".", "_x_")
    assert f"{pack}.nodes.selector" in modules
    assert f"{pack}.kernels.dense.attention" not in modules
    outside = {name.split(".")[0] for name in modules if not name.startswith(pack)} - sys.stdlib_module_names
    assert not outside & {"triton", "sageattention", "flash_attn", "rocm_sdk"}
    assert ops == []
