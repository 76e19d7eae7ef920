from attention_pack.cli import progress


def test_it_shows_the_share_and_plain_text_on_stderr(capsys, monkeypatch):
    monkeypatch.setattr(progress, "LOG_INTERVAL_SECONDS", 0)
    with progress.ProgressLine() as line:
        line(0.25, "flux\x1b[2J {0}")
        line(0.25, "the same share")
    out, err = capsys.readouterr()
    assert (out, "\x1b" in err) == ("", False)
    assert any("25%" in drawn and "the same share" in drawn for drawn in err.split("\r"))
    assert "flux[2J {0}" in err
