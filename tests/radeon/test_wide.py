"""The wide kernels on the emulator. `pytest -s` prints the docs' figures."""

import pytest
import torch

from attention_pack.kernels.configs.tile_choice import ladder
from attention_pack.system.gpu import named
from support import radeon
from support.hard_inputs import reference, relative_error
from support.kernel_calls import normal

# The most other instructions for each matrix or dot instruction.
MOST_OTHERS = {"gfx1030": 0.4, "gfx1100": 8, "gfx1201": 6}


def first_tile(arch):
    return ladder(named(arch).family, "fa2", 512)[0]


@pytest.mark.parametrize("arch", MOST_OTHERS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_ragged_lengths_over_two_rectangles(compiling, arch, dtype):
    q, k, v = normal("cpu", 37, 270, 384, heads=1, dtype=dtype)
    k[:, :, 140] = q[:, :, 0] * 5
    q, k, v = q * 1e-6, k * 1e6, v * 1e9  # beyond the range of fp16
    result = compiling(radeon.wide_attention, arch, first_tile(arch), q, k, v)
    assert [launch.name for launch in result.launches] == ["weigh_keys", "add_values"] * 2
    assert result.out.dtype == dtype
    assert relative_error(result.out, reference(q, k, v)) < radeon.tolerance("fa2", dtype)
    assert not result.overflow


@pytest.mark.parametrize("arch", MOST_OTHERS)
def test_each_product_is_made_once(compiling, arch):
    matrix, other = compiling(radeon.wide_loop_cost, arch, first_tile(arch))
    print(f"\n{arch}: {matrix:.0f} matrix and {other:.0f} other instructions")
    assert matrix == 2 * 512 * radeon.PAIRS / (64 if arch == "gfx1030" else 16**3)
    assert other < MOST_OTHERS[arch] * matrix
