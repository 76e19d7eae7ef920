import functools

import pytest

from support.calls import Tap


@pytest.fixture
def tap(monkeypatch):
    return functools.partial(Tap, monkeypatch)


@pytest.fixture
def logged(caplog):
    """What the pack has said in the log so far."""
    return lambda: [record.getMessage() for record in caplog.records if record.name.startswith("attention_pack")]
