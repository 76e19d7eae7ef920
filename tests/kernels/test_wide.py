import dataclasses
import random

import pytest
import torch

import attention_pack
from attention_pack.attention_backends.state import tuned_tiles
from attention_pack.kernels.configs import tile_choice
from attention_pack.kernels.configs.tile import Tile
from attention_pack.kernels.launcher import launch
from attention_pack.kernels.wide import forward as wide
from attention_pack.system.errors import UserError
from attention_pack.system.gpu import named
from support.hard_inputs import HARD_INPUTS, hard_input, reference, relative_error
from support.kernel_calls import normal, run

pytestmark = pytest.mark.slow

FP16_ERROR = 6e-4


@pytest.fixture
def small_rectangles(monkeypatch):
    monkeypatch.setattr(wide, "LONGEST_SIDE", 256)


@pytest.mark.parametrize("size", [264, 384, 512, 640, 1024])
def test_head_sizes(device, size):
    inputs, ran = normal(device, 70, 150, size, heads=1), []

    def watched(kernel, *arguments):
        ran.append(kernel)
        launch.on_device(kernel, *arguments)

    out = run("fa2", *inputs, launch=watched)
    assert ran == [wide.weigh_keys, wide.add_values]
    assert (out.shape, out.dtype) == (inputs[0].shape, torch.float16)
    assert relative_error(out, reference(*inputs)) < FP16_ERROR


def test_any_lengths_heads_and_tiles_with_the_log_sum_exp(device, small_rectangles):
    rng = random.Random(0)
    for seed in range(6):
        queries, keys, group = rng.choice([1, 65, 257]), rng.choice([1, 129, 256, 530]), rng.choice([1, 2])
        q, k, v = normal(device, queries, keys, 384, batches=3 - group, heads=group, key_heads=1, seed=seed)
        v, scale = v[..., : rng.choice([72, 384])], rng.choice([0.2, -0.05])
        tile = Tile(rng.choice([64, 128]), rng.choice([64, 256]), 4, 1, transposed_v=seed % 2 == 0)
        lse = q.new_empty(q.shape[:3], dtype=torch.float32)
        out = run("fa2", q, k, v, scale=scale, tile=tile, lse=lse)
        assert relative_error(out, reference(q, k, v, scale=scale, enable_gqa=True)) < FP16_ERROR
        torch.testing.assert_close(lse, (q.float() @ k.float().mT * scale).logsumexp(3), atol=2e-3, rtol=0)


@pytest.mark.parametrize("name", HARD_INPUTS)
def test_hard_inputs_cost_no_more_than_twice_the_rounding_of_the_output(device, name):
    q, k, v = hard_input(name, device, (1, 1, 200, 384))
    expected = reference(q[:, :, :64], k, v)
    assert relative_error(run("fa2", q[:, :, :64], k, v), expected) <= 2 * relative_error(
        expected.to(q.dtype), expected
    )


@pytest.mark.parametrize("place", [0, 130, 300, 519])
@pytest.mark.parametrize("height", [3, 1e3, 1e12])
def test_a_key_far_above_the_others_wherever_it_is(device, small_rectangles, place, height):
    q, k, v = normal(device, 16, 520, 384, heads=1, dtype=torch.bfloat16)
    k[:, :, place] = q[:, :, 0] * height
    assert relative_error(run("fa2", q, k, v), reference(q, k, v)) < 4e-3


@pytest.mark.parametrize("spoiled", range(3))
def test_a_nan_raises_the_flag(device, small_rectangles, spoiled):
    inputs, flag = normal(device, 16, 300, 384, heads=1), torch.zeros(1, dtype=torch.int32, device=device)
    run("fa2", *inputs, overflow=flag)
    assert not flag
    inputs[spoiled][0, 0, 3, 200] = torch.nan
    run("fa2", *inputs, overflow=flag)
    assert flag


@pytest.mark.parametrize("tokens", [16_384, 65_536, 262_144])
@pytest.mark.parametrize("compute_units", [2, 132])
def test_scratch_and_launches_stay_bounded_at_any_length(tokens, compute_units):
    gpu = dataclasses.replace(named("sm90"), compute_units=compute_units)
    x, scratch, pairs = torch.empty(1, 1, tokens, 1024, dtype=torch.float16, device="meta"), set(), []

    def note(kernel, grid, arguments, *_):
        if kernel is wide.add_values:
            scratch.add(sum(arguments[index].nbytes for index in (0, 1, 4, 5)))
            pairs.append(arguments[11] * arguments[12])

    run("fa2", x, x, x, tile=tile_choice.ladder("hopper", "fa2", 1024)[0], gpu=gpu, launch=note)
    assert sum(pairs) == tokens**2
    assert max(scratch) < 168 << 20
    assert max(pairs) * 2 * 1024 <= wide.flops_per_launch(gpu)


@pytest.mark.quick
def test_the_backend_takes_a_vae_head_and_says_why_not_with_a_mask(device):
    inputs = normal(device, 40, 40, 512, heads=1)
    out = attention_pack.attention(*inputs, backend="fa2_triton", strict=True)
    assert relative_error(out, reference(*inputs)) < FP16_ERROR
    with pytest.raises(UserError, match="above head size 256 it takes no mask and has no causal attention"):
        attention_pack.attention(*inputs, is_causal=True, backend="fa2_triton", strict=True)


def test_a_tile_tuned_on_a_wide_head_serves_no_narrow_one():
    tuned = tuned_tiles.TunedTile("fa2", 384, None, Tile(128, 32, 8, 1))
    assert [tuned.covers("fa2", size, 4096) for size in (256, 264, 384)] == [False, True, True]
