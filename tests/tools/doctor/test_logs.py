import codecs
import tracemalloc
from pathlib import Path

import pytest

from attention_pack.system.errors import UserError
from attention_pack.tools.doctor.faults import FAULTS
from attention_pack.tools.doctor.logs import LOG_LIMIT_BYTES, examine_log, sightings
from support.machines import RADEON_WINDOWS

LOGS = Path(__file__).with_name("logs")
# One line for each sign, in the form that the tool prints it. Paths and numbers are made up.
FAILURES = [line.split("\t") for line in (LOGS / "failures.tsv").read_text(encoding="utf-8").splitlines()]
HEALTHY = (LOGS / "healthy.txt").read_text(encoding="utf-8")
FAILURE = "C:/Temp/Größe/cuda_utils.c:14: error: include file 'Python.h' not found"


def examine(path):
    return [(finding.id, finding.evidence) for finding in examine_log(path, RADEON_WINDOWS)]


@pytest.mark.parametrize(("fault", "line"), FAILURES, ids=[fault for fault, _ in FAILURES])
def test_a_known_failure_is_named_and_no_other(fault, line):
    seen = sightings([HEALTHY + f"[2026-08-03 14:06:29.123] {line}\n" + HEALTHY])
    assert [(sighting.fault.id, sighting.line_number) for sighting in seen] == [(fault, HEALTHY.count("\n") + 1)]


def test_every_sign_has_a_sample():
    """Those that need a stack or a header are in test_log_context.py."""
    for fault in FAULTS:
        for sign in fault.signs:
            assert sign.under or sign.on or any(name == fault.id and sign.words in line for name, line in FAILURES), (
                sign
            )


def test_a_healthy_log_has_no_findings(tmp_path):
    assert examine(LOGS / "healthy.txt") == []
    (tmp_path / "empty.log").touch()
    assert examine(tmp_path / "empty.log") == []


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
def test_a_log_reads_the_same_however_it_was_saved(tmp_path, encoding, newline):
    path = tmp_path / "mein Protokoll ü.log"
    path.write_bytes(newline.join(["start", FAILURE, "end"]).encode(encoding))
    assert examine(path) == [("python-headers", f"line 2: {FAILURE}")]


@pytest.mark.parametrize("encoding", ["cp936", "cp932", "cp866", "cp1251"])
def test_a_log_in_another_machines_code_page(tmp_path, encoding):
    path = tmp_path / "build.log"
    path.write_bytes("Ошибка\r\nImportError: DLL load failed while importing libtriton: Ошибка\r\n".encode(encoding))
    assert [fault for fault, _ in examine(path)] == ["vc-runtime"]


def test_utf16_that_powershell_appended_to_a_plain_log(tmp_path):
    path = tmp_path / "comfy.log"
    path.write_bytes(HEALTHY.encode() * 4 + codecs.BOM_UTF16_LE + "No module named 'triton'\r\n".encode("utf-16-le"))
    assert [fault for fault, _ in examine(path)] == ["triton-missing"]


@pytest.mark.parametrize("line", ["No module named \x1b[1m'triton'\x1b[0m", "No\u00a0module named ‘triton’"])
def test_colours_and_typeset_quotes_hide_nothing(line):
    assert [sighting.fault.id for sighting in sightings([line])] == ["triton-missing"]


def test_a_progress_bars_carriage_returns_are_not_lines(tmp_path):
    path = tmp_path / "comfy.log"
    path.write_bytes(b"got prompt\r\n\r  0%\r 50%\r100%\r\n\r  0%\r 50%\rNo module named 'triton'\r 60%")
    assert examine(path) == [("triton-missing", "line 3: No module named 'triton'")]


def test_a_fault_is_named_once_and_a_note_becomes_a_warning(tmp_path):
    path = tmp_path / "comfy.log"
    path.write_text("module 'torch.distributed' has no attribute 'x'\n" * 50)
    assert [(finding.id, finding.severity) for finding in examine_log(path, RADEON_WINDOWS)] == [
        ("distributed-missing", "warning")
    ]


def test_a_logs_control_codes_do_not_reach_the_terminal():
    assert sightings(["\x1b]0;title\aNo module named 'triton'"])[0].line == "]0;title No module named 'triton'"


def test_a_line_of_megabytes_is_quoted_briefly():
    (sighting,) = sightings(["a.obj " * 500_000 + "[WinError 206] too long " + "b.obj " * 500_000])
    assert "WinError 206" in sighting.line
    assert len(sighting.line) < 300


@pytest.mark.parametrize("encoding", ["utf-16", "cp1252"])
@pytest.mark.slow
def test_100_megabytes_are_read_to_the_last_line_in_little_memory(tmp_path, encoding):
    piece = HEALTHY.replace("█", "é") + "loaded completely; 3836.12 MB loaded, full load: True\n" * 1000
    encoder, repeats, path = codecs.getincrementalencoder(encoding)(), 0, tmp_path / "huge.log"
    with path.open("wb") as file:
        while file.tell() < 100_000_000:
            repeats += bool(file.write(encoder.encode(piece)))
        file.write(encoder.encode(FAILURE))
    tracemalloc.start()
    try:
        findings, (_, peak) = examine(path), tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
        path.unlink()
    quote = FAILURE if encoding == "utf-16" else FAILURE.replace("öß", "\ufffd\ufffd")
    assert findings == [("python-headers", f"line {repeats * piece.count(chr(10)) + 1}: {quote}")]
    assert peak < 60_000_000


def test_what_is_no_log_is_refused_with_the_cause(tmp_path):
    (tmp_path / "log.zip").write_bytes(b"PK\x03\x04" + bytes(range(256)) * 20)
    with (tmp_path / "model.bin").open("wb") as file:
        file.truncate(LOG_LIMIT_BYTES + 1)
    causes = {
        "log.zip": "not a text file",
        "model.bin": "limit of 1024 MiB",
        "none": "does not exist",
        "": "is a folder",
    }
    for name, cause in causes.items():
        with pytest.raises(UserError, match=cause):
            examine(tmp_path / name)
    (tmp_path / "model.bin").unlink()
