import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from attention_pack.system.errors import UserError
from attention_pack.system.text import decode, read_blocks, read_text

TEXT = 'name = "Größe"\nwarps = 4\n'
LINES = st.lists(st.text("abc é模😀", max_size=3000), max_size=8)


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r", "\r\r\n"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"])
def test_a_file_reads_like_a_clean_one(tmp_path, encoding, newline):
    path = tmp_path / "my config 模.toml"
    path.write_bytes(TEXT.replace("\n", newline).encode(encoding))
    assert read_text(path) == TEXT


@settings(derandomize=True, deadline=None, max_examples=60, database=None)
@given(lines=LINES, encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-32"]), block=st.integers(1, 5000))
def test_blocks_add_up_to_the_text_wherever_they_are_cut(tmp_path_factory, lines, encoding, block):
    path = tmp_path_factory.getbasetemp() / "blocks.log"
    path.write_bytes("\r\n".join(lines).encode(encoding))
    assert "".join(read_blocks(path, 1 << 20, block)) == "\n".join(lines)


@settings(derandomize=True, deadline=None, max_examples=100, database=None)
@given(st.binary(max_size=64))
def test_any_bytes_decode_to_text_with_plain_line_ends(data):
    assert "\r" not in decode(data)


@pytest.mark.parametrize(
    ("data", "text"),
    [
        ("Ошибка: no module named triton\n".encode("utf-16-le"), "Ошибка: no module named triton\n"),
        ("模型: no module named triton\n".encode("utf-16-be"), "模型: no module named triton\n"),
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
