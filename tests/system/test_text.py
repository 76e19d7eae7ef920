from unittest import mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from attention_pack.kernels.configs.config_file import read
from attention_pack.system.errors import UserError
from attention_pack.system.text import read_blocks, read_text
from sandbox.locations import ROOT

TEXT = 'name = "Größe"\nwarps = 4\n'
LINES = st.lists(st.text("abc é模😀", max_size=3000), max_size=8)


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r", "\r\r\n"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
def test_a_file_reads_like_a_clean_one(tmp_path, encoding, newline):
    path = tmp_path / "my config 模.toml"
    path.write_bytes(TEXT.replace("\n", newline).encode(encoding))
    assert read_text(path) == TEXT


@settings(derandomize=True, deadline=None, max_examples=60, database=None)
@given(lines=LINES, encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-32"]), block=st.integers(3002, 6000))
def test_blocks_add_up_to_the_text_wherever_they_are_cut(tmp_path_factory, lines, encoding, block):
    path = tmp_path_factory.getbasetemp() / "blocks.log"
    path.write_bytes("\r\n".join(lines).encode(encoding))
    with mock.patch("attention_pack.system.text.BLOCK_LENGTH", block):
        assert "".join(read_blocks(path, 1 << 20)) == "\n".join(lines)


@pytest.mark.parametrize(("note", "encoding"), [("Größe™", "cp1252"), ("我的显卡", "cp936"), ("моя карта", "cp1251")])
def test_a_config_saved_in_a_code_page_keeps_every_tile(tmp_path, note, encoding):
    sample = ROOT / "tests/kernels/samples/config_v1.toml"
    (tmp_path / "a.toml").write_bytes(f"# {note}\n{read_text(sample)}".replace("™", note).encode(encoding))
    assert read(tmp_path / "a.toml").kernels == read(sample).kernels


@pytest.mark.parametrize(
    ("data", "text"),
    [
        ("Error: Ошибка\n".encode("utf-16-le"), "Error: Ошибка\n"),
        ("Error: 模型\n".encode("utf-16-be"), "Error: 模型\n"),
        (bytes(5001) + b"after a crash\n", "after a crash\n"),
        (bytes(4001) + b"after a crash\n", "after a crash\n"),
        (b"start\r\n\r 0%\r50%\r100%\r\n\r 0%\rcrash", "start\n\r 0%\r50%\r100%\n\r 0%\rcrash"),
    ],
)
def test_logs_with_no_bom_with_zeros_and_with_progress_bars(tmp_path, data, text):
    (tmp_path / "log").write_bytes(data)
    assert "".join(read_blocks(tmp_path / "log", 1 << 20)) == text


def test_a_file_at_the_limit_is_read_and_one_past_it_is_refused(tmp_path):
    path = tmp_path / "a.txt"
    path.write_bytes(b"x" * 10)
    assert read_text(path, 10) == "x" * 10
    with pytest.raises(UserError, match="limit of 9 bytes"):
        read_text(path, 9)


def test_a_binary_file_is_refused(tmp_path):
    (tmp_path / "a.png").write_bytes(b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR" + bytes(range(256)))
    with pytest.raises(UserError, match="not a text file"):
        read_text(tmp_path / "a.png")
