"""The stand-in models depend on their seed alone, and not on what the memory held before."""

import pytest
import torch

from sandbox.random_models import empty_is_nan
from support.families import FAMILIES, family


def test_an_empty_tensor_shows():
    with empty_is_nan():
        assert torch.empty(5).isnan().all()
    assert not torch.are_deterministic_algorithms_enabled()


@pytest.mark.parametrize("name", FAMILIES)
def test_nothing_is_left_empty(name):
    network = family(name).model.model
    tensors = [*network.named_parameters(), *network.named_buffers()]
    assert [key for key, tensor in tensors if tensor.isnan().any()] == []
