import queue

import pytest

from attention_pack.system import activity


@pytest.fixture
def heard(monkeypatch):
    messages = queue.Queue()
    monkeypatch.setattr(activity, "listeners", [messages.put])
    return messages


def test_long_work_is_told_as_it_goes_on_and_its_end_too_even_if_it_fails(heard, monkeypatch, caplog):
    def race():
        with activity.announced("Racing."):
            assert heard.get(timeout=60) == "Racing."
            with activity.announced("Compiling."):
                assert heard.get(timeout=60) == "Compiling."
                raise KeyError

    monkeypatch.setattr(activity, "PATIENCE_SECONDS", 0)
    with caplog.at_level("INFO"), pytest.raises(KeyError):
        race()
    assert list(heard.queue) == ["Racing.", None]
    assert caplog.messages == ["Attention Pack: Racing.", "Attention Pack: Compiling."]


def test_short_work_is_not_told_and_work_within_work_counts_once(heard, monkeypatch):
    monkeypatch.setattr(activity, "PATIENCE_SECONDS", 600)
    monkeypatch.setattr(activity, "perf_counter", iter([0, 1, 3, 7]).__next__)
    monkeypatch.setattr(activity.spent, "seconds", 10)
    with activity.announced("Racing."), activity.announced("Compiling."):
        pass
    assert (heard.empty(), activity.spent.seconds) == (True, 17)
