"""The log-sum-exp, from the code that a Radeon runs."""

import pytest
import torch

from attention_pack.kernels.configs.tile_choice import ladder
from attention_pack.system.gpu import named
from support.calls import normal_call
from support.radeon_lse import log_sum_exp


@pytest.mark.parametrize(("arch", "kernel"), [("gfx1100", "sage"), ("gfx1030", "fa2")])
def test_it_is_of_the_scores_as_given(compiling, arch, kernel):
    query, key, value = normal_call(shape=(1, 1, 37, 64), keys=117, dtype=torch.bfloat16).tensors
    key = key + 3
    lse = compiling(log_sum_exp, arch, kernel, ladder(named(arch).family, kernel, 64)[0], query, key, value)
    torch.testing.assert_close(lse, (query.float() @ key.float().mT / 8).logsumexp(3), rtol=0, atol=0.02)
