"""install.py with a real pip. Windows is a parameter, and torch and triton-windows are empty stand-ins."""

import shutil
import zipfile

import filelock
import pytest

from attention_pack.system import tritons
from sandbox.locations import ROOT
from support.installs import Environment
from support.machines import lay_out

pytestmark = pytest.mark.slow

TRITON_WINDOWS = ("3.5.1.post24", "3.6.0.post25", "3.6.0.post26", "3.7.1.post27", "3.8.0.post29")
INSTALL = """
import runpy, sys
runpy.run_path(sys.argv[1])["load_package"]()
from attention_pack.system import cards
from attention_pack.system.install import provide_triton
cards.display_adapters = lambda: [(sys.argv[3], "1")]
print(provide_triton(sys.argv[2]))
"""


@pytest.fixture(scope="module")
def wheelhouse(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheelhouse")
    for version in TRITON_WINDOWS:
        info = f"triton_windows-{version}.dist-info"
        with zipfile.ZipFile(folder / f"triton_windows-{version}-py3-none-any.whl", "w") as wheel:
            wheel.writestr("triton/__init__.py", f"__version__ = '{version[:5]}'")
            wheel.writestr(f"{info}/METADATA", f"Metadata-Version: 2.1\nName: triton-windows\nVersion: {version}\n")
            wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
            wheel.writestr(f"{info}/RECORD", "")
    return folder


@pytest.fixture(scope="module")
def bare(tmp_path_factory):
    environment = Environment(tmp_path_factory.mktemp("bare") / "Comfy UI é", inherit=False)
    shutil.copytree(filelock.__path__[0], environment.site / "filelock")  # torch brings it
    return environment


@pytest.fixture
def install(bare, wheelhouse, pack_home):
    """Returns install.py's message, and the packages that it added."""

    def run(torch, platform="win32", wheels=wheelhouse, card="AMD Radeon RX 9070"):
        if torch:
            (bare.site / "torch").mkdir()
            (bare.site / "torch" / "__init__.py").write_text("raise OSError('install.py must not import torch')")
            (bare.site / "torch" / "version.py").write_text(f"__version__ = '{torch}'\nhip = '7.2'")
        before = bare.own_packages()
        variables = {"PIP_FIND_LINKS": wheels.as_uri(), "ATTENTION_PACK_HOME": str(pack_home)}
        printed = bare.python("-c", INSTALL, ROOT / "__main__.py", platform, card, **variables)
        return printed.splitlines()[-1], bare.own_packages() - before

    yield run
    for folder in [*bare.site.glob("torch*"), *bare.site.glob("triton*")]:
        shutil.rmtree(folder)


@pytest.mark.parametrize(
    ("torch", "triton"),
    [("2.9.1+rocmsdk20260116", "3.6.0.post26"), ("2.12.0a0+rocm7.13.0", "3.7.1.post27"), ("2.14.1", "3.8.0.post29")],
)
def test_windows_gets_the_triton_that_matches_torch(install, torch, triton):
    message, added = install(torch)
    assert added == {f"triton_windows-{triton}"}
    assert message.startswith("Installed")


@pytest.mark.parametrize(
    ("torch", "present", "added"),
    [("2.9.1", None, {"triton_windows-3.6.0.post25"}), ("2.13.0", None, set()), ("2.13.0", "3.7.1", set())],
)
def test_an_rx_6000_gets_the_build_that_is_reported_as_stable(install, bare, wheelhouse, torch, present, added):
    if present:
        bare.python("-m", "pip", "install", next(wheelhouse.glob(f"*{present}*")))
    assert install(torch, card="AMD Radeon RX 6800")[1] == added
    private = [path.name for path in tritons.private_folder().glob("*.dist-info")]
    assert private == ([] if added else ["triton_windows-3.6.0.post25.dist-info"])


def test_a_triton_that_is_there_stays_even_if_it_does_not_match(install, bare, wheelhouse):
    bare.python("-m", "pip", "install", next(wheelhouse.glob("*3.6.0.post25*")))
    assert install("2.14.1") == ("Triton is installed, and stays as it is.", set())


@pytest.mark.parametrize(
    ("torch", "platform", "words"),
    [
        ("2.14.1", "linux", "comes with a GPU build of torch"),
        (None, "win32", "ComfyUI's own Python"),
    ],
)
def test_nothing_is_installed_where_torch_is_the_one_to_bring_it(install, torch, platform, words):
    message, added = install(torch, platform)
    assert words in message
    assert not added


@pytest.mark.parametrize(("torch", "old_triton"), [("2.16.0+rocm7.14", False), ("2.7.0+cu118", True)])
def test_a_triton_that_torch_does_not_know_is_kept_out_of_its_sight(install, bare, wheelhouse, torch, old_triton):
    if old_triton:
        bare.python("-m", "pip", "install", next(wheelhouse.glob("*3.5.1*")))
    message, added = install(torch)
    assert "Installed Triton 3.8.0 for the bundled kernels alone" in message
    assert (tritons.private().version, added) == ("3.8.0", set())


@pytest.mark.parametrize("torch", ["2.14.1", "2.16.0"])
def test_a_failed_download_does_not_fail_the_install(install, tmp_path, pack_home, torch):
    message, added = install(torch, wheels=tmp_path)
    assert "failed" in message
    assert not added
    assert not [path for path in pack_home.iterdir() if path.is_dir()]


@pytest.mark.parametrize(("folder", "stays"), [("python_embeded", False), ("python", True)])
def test_a_triton_in_the_users_profile_counts_only_where_comfyui_sees_it(tmp_path, folder, stays):
    """Manager starts install.py without -s, and the portable ComfyUI runs with it."""
    python = Environment(tmp_path / folder, inherit=False, options=["--without-pip", "--system-site-packages"])
    python.variables["PYTHONUSERBASE"] = str(tmp_path / "profile")
    theirs = python.python("-c", "import site; print(site.getusersitepackages())").strip()
    lay_out(tmp_path / theirs, {"triton/__init__.py": "__version__ = '3.7.1'"})
    lay_out(python.site, {"torch/__init__.py": "", "torch/version.py": "__version__ = '2.13.0'"})
    assert ("stays as it is" in python.python(ROOT / "install.py")) == stays
