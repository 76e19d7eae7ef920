import sys

from attention_pack.tools.doctor.programs import Answer, ask


def test_an_answer_in_utf16():
    command = [sys.executable, "-c", "import os; os.write(1, 'Größe=1'.encode('utf-16-le'))"]
    assert ask(command, encoding="utf-16-le") == Answer(True, "Größe=1")


def test_a_program_that_fails_hangs_or_is_missing():
    assert ask([sys.executable, "-c", "raise SystemExit('no')"]) == Answer(False, "no")
    assert ask([sys.executable, "-c", "import time; time.sleep(600)"], 0.2) == Answer(False, "no answer within 0.2 s")
    assert not ask(["no-such-program"]).ok
