"""The way that a real GPU takes through sparse attention's rounds, which the interpreter does not."""

import torch

from support.radeon_rounds import add_in_rounds


def test_every_round_starts_its_launches_in_order_on_torchs_stream(compiling):
    total, streams = compiling(add_in_rounds, 3)
    assert torch.equal(total, 6 * 3 * torch.arange(70))
    assert streams == [2] * 6
