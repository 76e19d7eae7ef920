import pytest
import torch

from attention_pack.attention_backends.registry import BACKENDS
from attention_pack.tools.doctor import proof


@pytest.mark.parametrize("kind", proof.LENGTHS)
def test_no_backend_refuses_the_doctors_call(kind, monkeypatch):
    monkeypatch.setitem(proof.LENGTHS, "cpu", proof.LENGTHS[kind])
    call = proof.trial_call(torch.device("cpu"))
    assert {name: reasons for name, backend in BACKENDS.items() if (reasons := backend.refusals(call))} == {}
