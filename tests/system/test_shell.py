import json
import os
import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from attention_pack.system.shell import Shell, current_shell

CMD = Shell("cmd", True, r"C:\Users\Zoë Q", "Zoë Q")
POWERSHELL = Shell("powershell", True, r"C:\Users\Zoë Q", "Zoë Q")
ECHO = "import json, os, sys; print(json.dumps([os.getenv('WORD'), *sys.argv[1:]]))"
# Paths and requirements. Windows allows no double quote in a path.
WORDS = st.text("ab é$&;'`()[]<>|^%!#*,=\\/~" + ('"\n' if os.name != "nt" else ""), min_size=1, max_size=12)


@settings(derandomize=True, deadline=None, max_examples=25, database=None)
@given(word=WORDS)
def test_this_systems_real_shell_passes_any_word_on_unchanged(word):
    shell = current_shell("cmd" if os.name == "nt" else "sh")
    private = [os.path.join(shell.home, "x" + word), os.path.join(os.sep, "data", shell.user, "x")]
    line = shell.set("WORD", word) + "&& " + shell.command(sys.executable, "-S", "-c", ECHO, word, *private)
    assert json.loads(subprocess.check_output(line, shell=True)) == [word, word, *private]


@pytest.mark.parametrize(
    ("word", "cmd", "powershell"),
    [
        ("--no-deps", "--no-deps", "--no-deps"),
        ("triton>=3.6,<3.7", '"triton>=3.6,<3.7"', "'triton>=3.6,<3.7'"),
        (r"D:\O'Neil’s $ai", '"D:\\O\'Neil’s $ai"', r"'D:\O''Neil’’s $ai'"),
        (r"D:\%PATH%", r'"D:\\"^%"PATH"^%""', r"'D:\%PATH%'"),
        ("D:\\my ai\\", '"D:\\my ai\\\\"', "'D:\\my ai\\'"),
        (r"c:\users\zoë q\$x", r'"%USERPROFILE%\$x"', r'"${env:USERPROFILE}\`$x"'),
        (r"D:\Zoë Q\x", r'"D:\%USERNAME%\x"', r'"D:\$([Environment]::UserName)\x"'),
        (r"C:\Users\Zoë Quinn", r'"C:\Users\Zoë Quinn"', r"'C:\Users\Zoë Quinn'"),
    ],
)
def test_words_for_the_windows_shells(word, cmd, powershell):
    assert (CMD.quote(word), POWERSHELL.quote(word)) == (cmd, powershell)


def test_powershell_calls_a_quoted_program():
    assert POWERSHELL.command(r"C:\my ai\python.exe", "-m", "pip") == r"& 'C:\my ai\python.exe' -m pip"


def test_folders_go_before_the_path():
    folders = [r"C:\a b", r"C:\c"]
    assert CMD.prepend_path(folders) == r'set "PATH=C:\a b;C:\c;%PATH%"'
    assert POWERSHELL.prepend_path(folders) == r"$env:PATH = 'C:\a b;C:\c;' + $env:PATH"
    assert Shell("sh", False).prepend_path(["/a b", "/c"]) == "export PATH='/a b':/c:\"$PATH\""
