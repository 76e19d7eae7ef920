"""Every sparse kernel with the shipped Radeon tiles, compiled and then run on the emulator."""

import pytest
import torch

from attention_pack.kernels.configs.tile_choice import ladder
from attention_pack.system.gpu import named
from support import radeon
from support.hard_inputs import reference, relative_error
from support.sparse_inputs import clustered


@pytest.mark.parametrize(
    ("arch", "most_instructions"),
    [("gfx1030", 1.3), ("gfx1100", 1.15), ("gfx1201", 1.15)],
)
def test_a_calibrated_call_and_the_cost_of_an_exact_block(compiling, arch, most_instructions):
    """`pytest -s` prints the figures of docs/development/sparse.md."""
    q, k, v = clustered(8, 256, 128, nats=12, noise=0.15, dtype=torch.bfloat16)
    q = q[:, :, :1] + 0.05 * q  # alike, as in a block of a long call
    tile, dense_tile = (ladder(named(arch).family, kernel, 128)[0] for kernel in ("sparse", "sage"))
    result, launches = compiling(radeon.sparse_attention, arch, tile, q, k, v, max_error=0.1)
    error, kept = relative_error(result.out, reference(q, k, v)), result.pattern.kept.item()
    assert kept <= 2  # of 4
    assert error < 0.1
    assert result.errors.item() == pytest.approx(error, abs=0.005)
    attempts = [each for each in launches if each.name == "attend_sparse"]
    assert not attempts[0].traffic["scratch bytes"]
    assert sum(each.issued.total() for each in attempts[1:]) < 0.1 * attempts[0].issued.total()

    def issued(blocks):
        pattern = result.pattern._replace(kept=torch.full_like(result.pattern.kept, blocks))
        _, launches = compiling(radeon.sparse_attention, arch, tile, q, k, v, pattern, max_error=0.1, density=0.5)
        return next(each for each in launches if each.name == "attend_sparse").issued.total()

    per_block = (issued(kept + 1) - attempts[0].issued.total()) * radeon.PAIRS / 64**2
    dense = compiling(radeon.loop_cost, arch, "sage", dense_tile, 128, q.dtype).instructions
    print(f"{arch}: {per_block:.0f} instructions in an exact block, {dense:.0f} in sage_triton")
    assert per_block < most_instructions * dense
