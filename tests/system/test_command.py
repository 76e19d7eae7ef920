import os
import re
import subprocess
import sys

from sandbox.comfy_server import copy_pack
from sandbox.locations import ROOT
from support.installs import project_files

PRINT_COMMAND = """
import runpy, sys
runpy.run_path(sys.argv[1])["load_package"]()
from attention_pack.system.command import pack_command
print(pack_command("doctor", "--log", "no such.log"))
"""


def test_the_command_runs_in_a_clone_with_an_awkward_path_and_hides_the_home_folder(tmp_path):
    home = tmp_path / "Zoë's files"
    copy_pack(home / "my pack")
    options = {"env": {**os.environ, "HOME": str(home), "USERPROFILE": str(home), "PYTHONUTF8": "1", "PROMPT": "$G"}}
    options |= {"encoding": "utf-8", "capture_output": True}
    command = subprocess.run([sys.executable, "-c", PRINT_COMMAND, home / "my pack/__main__.py"], **options).stdout
    assert "Zo" not in command
    shell = ["powershell", "-Command"] if command.startswith("&") or "${env:" in command else None
    done = subprocess.run([*shell, command] if shell else command.strip(), shell=not shell, **options)
    assert "no such.log does not exist" in done.stderr


def test_no_message_names_a_program_that_a_clone_lacks():
    sources = [
        name for name in project_files() if name.endswith((".py", ".js")) and not name.startswith(("tests", "scripts"))
    ]
    bare = re.compile(r"^(?! *\"\"\").*`attention-pack [a-z].*", re.MULTILINE)
    assert [line for name in sources for line in bare.findall((ROOT / name).read_text(encoding="utf-8"))] == []
