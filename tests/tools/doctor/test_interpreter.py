import sys

import pytest

from attention_pack.tools.doctor.interpreter import current_interpreter, kind_of
from support.machines import lay_out


@pytest.mark.parametrize(
    ("files", "kind"),
    [
        (["custom_nodes/x"], "Desktop"),
        (["custom_nodes/x", "main.py"], "venv"),
        ([".venv/conda-meta/history"], "conda"),
    ],
)
def test_the_kind_of_environment(tmp_path, files, kind):
    assert kind_of(lay_out(tmp_path, dict.fromkeys(files, "")) / ".venv", tmp_path / "base") == kind


def test_the_portable_python_with_and_without_its_libs(tmp_path, monkeypatch):
    folder = lay_out(tmp_path / "Zoë's ComfyUI/python_embeded", {"python312._pth": "."})
    for name, value in {"executable": folder / "python.exe", "exec_prefix": folder, "base_exec_prefix": folder}.items():
        monkeypatch.setattr(sys, name, str(value))
    python = current_interpreter(windows=True)
    assert (python.kind, python.libs, python.start) == ("portable", False, (sys.executable, "-s"))
    lay_out(folder, {f"libs/python3{sys.version_info.minor}.lib": ""})
    assert current_interpreter(windows=True).libs
