"""A model may rewrite its mask in place at any time, and under inference mode nothing tells that it did."""

import itertools

import pytest
import torch

from attention_pack import attention
from attention_pack.attention_backends.guard.guarded_run import GuardedRun
from support.hard_inputs import reference, relative_error
from support.kernel_calls import normal

PASSES, LAYERS, QUERIES, KEYS = 3, 2, 8, 256


@pytest.mark.parametrize("rows", [1, QUERIES])
@pytest.mark.parametrize("open_calls", [{1, 3, 5}, {5}], ids=["every later layer", "one late layer of one pass"])
@torch.inference_mode()
def test_each_call_gets_the_mask_as_it_is_then(open_calls, rows, device):
    q, k, v = normal(device, QUERIES, KEYS, heads=1)
    mask, numbers = torch.empty(1, 1, rows, KEYS, dtype=torch.bool, device=device), itertools.count()

    def model():
        for _ in range(LAYERS):
            mask.fill_(next(numbers) in open_calls)[..., : KEYS // 2] = True
            out = attention(q, k, v, mask, backend="fa2_triton", strict=True)
            assert relative_error(out, reference(q, k, v, mask)) < 0.005

    with GuardedRun() as run:
        for _ in range(PASSES):
            run.evaluate(model, device)
    assert (run.calls, run.redone) == ({"fa2_triton": PASSES * LAYERS}, 0)
