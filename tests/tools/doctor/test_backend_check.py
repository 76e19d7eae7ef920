import pytest
import torch

from attention_pack.attention_backends.registry import BACKENDS
from attention_pack.tools.doctor import backend_check


@pytest.mark.parametrize("kind", backend_check.LENGTHS)
def test_no_backend_refuses_the_doctors_call(kind, monkeypatch):
    monkeypatch.setitem(backend_check.LENGTHS, "cpu", backend_check.LENGTHS[kind])
    call = backend_check.trial_call(torch.device("cpu"))
    asked = {name: backend for name, backend in BACKENDS.items() if name != "xformers"}  # It asks its own package.
    assert {name: reasons for name, backend in asked.items() if (reasons := backend.refusals(call))} == {}
