"""A mask that a model's layers share is surveyed once a pass, and never trusted where it changes."""

from unittest import mock

import pytest
import torch

from attention_pack import attention
from attention_pack.attention_backends.guard.guarded_run import GuardedRun
from attention_pack.kernels import forward
from support.hard_inputs import reference, relative_error
from support.kernel_calls import normal

LAYERS, QUERIES, KEYS = 3, 8, 256


def half_of_the_keys(device, layer):
    return ((torch.arange(KEYS, device=device) < KEYS // 2) ^ bool(layer % 2)).repeat(QUERIES, 1)


def surveys_per_pass(device, mask_for):
    """Checks every layer's output, since the guard looks at only one of a pass."""
    q, k, v = normal(device, QUERIES, KEYS, heads=1)

    def model():
        for layer in range(LAYERS):
            mask = mask_for(layer)
            out = attention(q, k, v, mask[None, None], backend="fa2_triton", strict=True)
            assert relative_error(out, reference(q, k, v, mask)) < 0.005

    counts = []
    with GuardedRun() as run:
        for _ in range(3):
            with mock.patch.object(forward, "survey", wraps=forward.survey) as survey:
                run.evaluate(model, device)
            counts.append(survey.call_count)
    assert not run.redone
    return counts


@pytest.fixture(params=[torch.inference_mode, torch.no_grad])
def _in_each_mode(request):
    with request.param():
        yield


@pytest.mark.usefixtures("_in_each_mode")
def test_a_shared_mask_is_surveyed_once_a_pass(device):
    mask = half_of_the_keys(device, 0)
    assert surveys_per_pass(device, lambda layer: mask)[1:] == [1, 1]


@pytest.mark.usefixtures("_in_each_mode")
def test_a_mask_that_is_rewritten_between_layers_is_surveyed_by_each(device):
    mask = half_of_the_keys(device, 0)
    assert surveys_per_pass(device, lambda layer: mask.copy_(half_of_the_keys(device, layer)))[1:] == [LAYERS] * 2


@pytest.mark.usefixtures("_in_each_mode")
def test_a_mask_that_is_rewritten_between_passes_is_surveyed_by_each(device):
    mask, calls = half_of_the_keys(device, 0), iter(range(100))

    def mask_for(layer):
        number = next(calls)
        return mask if layer else mask.copy_(half_of_the_keys(device, number // LAYERS))

    assert surveys_per_pass(device, mask_for)[1:] == [1, 1]


@pytest.mark.usefixtures("_in_each_mode")
def test_each_layers_own_mask_is_surveyed(device):
    masks = torch.stack([half_of_the_keys(device, layer) for layer in range(LAYERS)])
    assert surveys_per_pass(device, lambda layer: masks[layer])[1:] == [LAYERS] * 2
    assert surveys_per_pass(device, lambda layer: half_of_the_keys(device, layer))[1:] == [LAYERS] * 2
