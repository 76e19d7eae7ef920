"""A wheel and `pip install git+file://…`, used from outside the checkout."""

import ast
import json
import re
import sys
import zipfile

import pytest

import attention_pack
from sandbox.locations import ROOT
from support.installs import Environment, output_of, project_files

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
SOURCE_FOLDERS = ("attention_backends/", "tools/", "cli/", "integrations/", "kernels/", "nodes/", "system/")
ATTEND = """
import attention_pack, json, torch
device = "cuda" if torch.cuda.is_available() else "cpu"
q, k, v = torch.randn(3, 1, 2, 40, 64, device=device).half()
out = attention_pack.attention(q, k, v, backend="fa2_triton", strict=True)
expected = torch.nn.functional.scaled_dot_product_attention(q.float(), k.float(), v.float())
print(json.dumps([attention_pack.__file__, (out - expected).abs().max().item()]))
"""


@pytest.fixture(scope="module")
def wheel(repository, tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    output_of(sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, repository)  # by way of the sdist
    return next(folder.glob("*.whl"))


def test_the_wheel_holds_every_source_and_data_file_and_no_tests(wheel):
    with zipfile.ZipFile(wheel) as archive:
        held = {name.removeprefix("attention_pack/") for name in archive.namelist() if ".dist-info/" not in name}
    expected = {name for name in project_files() if name.startswith(SOURCE_FOLDERS)}
    assert "kernels/configs/rdna3.toml" in expected
    assert held == expected | {"__init__.py", "__main__.py", "install.py", "prestartup_script.py"}


@pytest.mark.parametrize("source", ["wheel", "git"])
@pytest.mark.slow
def test_an_install_gives_the_function_and_the_command(source, wheel, repository, tmp_path):
    environment = Environment(tmp_path / "my environment", inherit=True)
    target = wheel if source == "wheel" else f"git+{repository.as_uri()}"
    environment.python("-m", "pip", "install", "--no-build-isolation", target)

    assert environment.own_packages() == {f"comfyui_attention_pack-{attention_pack.__version__}"}
    location, error = json.loads(environment.python("-c", ATTEND))
    assert location.startswith(str(environment.site))
    assert error < 2e-3
    assert environment.run("attention-pack", "--version").strip() == attention_pack.__version__
    assert "--arch" in environment.run("attention-pack", "verify", "--help")


def test_requirements_are_the_same_for_pip_and_manager_and_name_neither_torch_nor_triton():
    assert (ROOT / "requirements.txt").read_text(encoding="utf-8").splitlines() == PROJECT["dependencies"]
    assert not [line for line in PROJECT["dependencies"] if re.search("torch|triton", line)]


def test_the_registry_gets_the_packs_own_version():
    assert re.fullmatch(r"\d+\.\d+\.\d+", PROJECT["version"])
    assert PROJECT["version"] == attention_pack.__version__


def test_no_file_uses_what_the_registry_bans():
    sources = [name for name in project_files() if name.endswith(".py")]
    calls = [
        (name, node.func.id)
        for name in sources
        for node in ast.walk(ast.parse((ROOT / name).read_bytes(), feature_version=(3, 10)))
        if isinstance(node, ast.Call) and isinstance(node.func, ast.Name)
    ]
    assert calls
    assert [call for call in calls if call[1] in ("eval", "exec")] == []
