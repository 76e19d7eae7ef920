import functools

import pytest

from support.calls import Tap


@pytest.fixture
def tap(monkeypatch):
    return functools.partial(Tap, monkeypatch)
