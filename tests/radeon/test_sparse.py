"""Every sparse kernel with the shipped Radeon tiles, compiled and then run on the emulator."""

import pytest
import torch

from attention_pack.kernels.config import ladder
from attention_pack.system.gpu import named
from support import radeon
from support.hard_inputs import reference, relative_error
from support.sparse_inputs import clustered


@pytest.mark.parametrize(
    ("arch", "dtype"), [("gfx1030", torch.bfloat16), ("gfx1100", torch.bfloat16), ("gfx1201", torch.float16)]
)
def test_a_calibrated_call(compiling, arch, dtype):
    inputs = clustered(70, 330, 128, nats=12, noise=0.15, dtype=dtype)
    tile = ladder(named(arch).family, "sparse", 128)[0]
    result, launches = compiling(radeon.sparse_attention, arch, tile, *inputs, max_error=0.05)
    error = relative_error(result.out, reference(*inputs))
    assert result.pattern.kept.item() <= 4  # of 6
    assert error < 0.05
    assert result.errors.item() == pytest.approx(error, abs=0.005)
    assert launches[-1].name == "attend_sparse"
    assert not launches[-1].traffic["scratch bytes"]
