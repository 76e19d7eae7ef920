import itertools
import random

import pytest
import torch

from attention_pack.kernels.configs.tile import Tile
from attention_pack.kernels.launcher.launch import on_device
from attention_pack.kernels.masking.block_mask import block_mask_of
from attention_pack.system.gpu import detect, named
from support.hard_inputs import reference, relative_error
from support.kernel_calls import KERNELS, TOLERANCE, normal, run

pytestmark = pytest.mark.slow

every_kernel = pytest.mark.parametrize("kernel", KERNELS)


def additive(keep, hidden=-torch.inf, dtype=torch.float16):
    return torch.zeros_like(keep, dtype=dtype).masked_fill_(~keep, hidden)


def key_padding(device, keys, *kept):
    keep = torch.zeros(1, 1, 1, keys, dtype=torch.bool, device=device)
    for span in kept:
        keep[..., span] = True
    return keep


@pytest.mark.parametrize("kernel", ["fa2", "sage"])
@pytest.mark.parametrize("boolean", [True, False])
def test_every_broadcast_shape(device, kernel, boolean):
    inputs = normal(device, 20, 70, batches=2, heads=2, key_heads=1)
    generator = torch.Generator().manual_seed(0)
    for shape in itertools.product((1, 2), (1, 2), (1, 20), (1, 70)):
        keep = torch.rand(shape, generator=generator) > 0.3
        keep.view(-1)[0] = True
        mask = (keep if boolean else additive(keep) + torch.randn(shape, generator=generator).half()).to(device)
        expected = reference(*inputs, mask, enable_gqa=True)
        assert relative_error(run(kernel, *inputs, mask), expected) < TOLERANCE[kernel], shape


@every_kernel
@pytest.mark.parametrize("causal", [False, True])
def test_regions_of_clear_partial_and_hidden_tiles(device, kernel, causal):
    inputs = normal(device, 200, 720, heads=1)
    keep = torch.zeros(1, 1, 200, 720, dtype=torch.bool, device=device)
    keep[..., :130, :450] = keep[..., 130:, :9] = keep[..., 130:, 250:] = True
    expected = reference(*inputs, keep.tril() if causal else keep)
    assert relative_error(run(kernel, *inputs, keep, causal), expected) < TOLERANCE[kernel]


@every_kernel
@pytest.mark.parametrize("hidden", [None, -torch.inf, torch.finfo(torch.float16).min])
def test_masked_keys_have_no_effect_whatever_they_hold(device, kernel, hidden):
    q, k, v = normal(device, 30, 700, heads=1)
    keep = key_padding(device, 700, slice(3, 530), slice(600, 601))
    mask = keep if hidden is None else additive(keep, hidden)
    clean = run(kernel, q, k, v, mask)
    assert relative_error(clean, reference(q, k, v, keep)) < TOLERANCE[kernel]
    for junk in (torch.nan, torch.inf, 60000.0):
        spoiled = [tensor.masked_fill(~keep.mT, junk) for tensor in (k, v)]
        assert torch.equal(run(kernel, q, *spoiled, mask), clean)


@every_kernel
@pytest.mark.quick
def test_a_fully_masked_row_is_zero(device, kernel):
    q, k, v = normal(device, 20, 70)
    keep = torch.ones(1, 1, 20, 70, dtype=torch.bool, device=device)
    keep[..., 5, :] = False
    for mask in (keep, additive(keep)):
        out = run(kernel, q, k, v + 1, mask)
        assert not out[:, :, 5].any()
        assert out[:, :, 6].all()
    assert not run(kernel, q, k, v + 1, keep & False).any()


@pytest.mark.parametrize("kernel", ["fa2", "sage"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_a_row_of_the_lowest_float_averages_the_values(device, kernel, dtype):
    q, k, v = normal(device, 20, 70)
    mask = torch.zeros(1, 1, 20, 70, dtype=dtype, device=device)
    mask[..., 5, :] = torch.finfo(dtype).min
    assert relative_error(run(kernel, q, k, v, mask)[:, :, 5], v.double().mean(2)) < TOLERANCE[kernel]


@pytest.mark.quick
def test_hidden_tiles_are_never_scheduled(device):
    keep = key_padding(device, 640, slice(64, 200), slice(512, 576))
    schedule = block_mask_of(keep.to(torch.int8), 1, 640, Tile(64, 64, 4, 1), on_device).schedules.flatten().tolist()
    assert schedule[:5] == [3, 1, 1, 2, 8]
    assert schedule[-1] == 3


def test_a_mild_bias_per_key_leaves_its_tile_clear(device):
    bias = torch.linspace(-16_000, 16_000, 400, device=device).view(1, 1, 1, -1)
    bias[..., 70], bias[..., 128:192] = -17_000, -torch.inf
    found = block_mask_of(bias, 1, 400, Tile(64, 64, 4, 1), on_device)
    assert found.schedules.flatten().tolist()[:6] == [4, 2, 0, 3, 4, 5]
    assert found.biases[0] > 0
    assert block_mask_of(additive(bias > 0), 1, 400, Tile(64, 64, 4, 1), on_device).biases[0] == 0


@every_kernel
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_bias_per_key_that_differs_by_batch_and_head(device, kernel, dtype):
    q, k, v = normal(device, 30, 530, batches=2, dtype=dtype)
    bias = torch.randn(2, 2, 1, 530, generator=torch.Generator().manual_seed(0)).to(device, dtype)
    bias[0, 1] = 0
    bias[1, 0, :, :200] -= 12
    bias[1, 1] += 12
    bias[..., 260:330] = -torch.inf
    lse = q.new_empty(q.shape[:3], dtype=torch.float32)
    assert relative_error(run(kernel, q, k, v, bias, lse=lse), reference(q, k, v, bias)) < TOLERANCE[kernel]
    torch.testing.assert_close(lse, (q.float() @ k.float().mT / 8 + bias).logsumexp(3), atol=0.05, rtol=0)


@pytest.mark.parametrize("seed", range(8))
def test_a_mask_of_pairs_is_sorted_by_every_row_of_a_block(device, seed):
    chance = random.Random(seed)
    tile = Tile(chance.choice((16, 32)), 16, 4, 1)
    queries, keys = chance.randint(2, 70), chance.choice((40, 1027, 2200))  # past STRIP_KEYS and LIST_TILES
    generator = torch.Generator().manual_seed(seed)
    coarse = torch.rand(2, 1, -(-queries // tile.block_m), -(-keys // 16), generator=generator) > 0.5
    keep = coarse.repeat_interleave(tile.block_m, 2).repeat_interleave(16, 3)[:, :, :queries, :keys]
    keep = keep ^ (torch.rand(keep.shape, generator=generator) < 0.002)
    found = block_mask_of((additive(keep) if seed % 2 else keep.to(torch.int8)).to(device), 1, keys, tile, on_device)

    assert torch.equal(found.live.cpu().bool(), keep.any(2))
    for plane, schedules in zip(keep[:, 0], found.schedules[:, 0].tolist(), strict=True):
        for block, (clear_count, partial_count, *listed, _) in zip(plane.split(tile.block_m), schedules, strict=True):
            tiles = list(enumerate(block.split(16, 1)))
            clear = [n for n, part in tiles if part.all() and part.shape[1] == 16]
            assert listed[:clear_count] == clear
            assert listed[::-1][:partial_count] == [n for n, part in tiles if part.any() and n not in clear]


PIPELINED = Tile(64, 64, warps=4, stages=2)


def on_hopper(device):
    return detect(device) if device.type == "cuda" else named("sm90")


@every_kernel
@pytest.mark.parametrize("keys", [512, 509])
@pytest.mark.parametrize("kind", ["bias", "lowest", "boolean"])
def test_a_mask_that_alters_every_tile(device, kernel, keys, kind):
    q, k, v = normal(device, 150, keys, heads=1)
    keep = (torch.rand(1, 1, 150, keys) > 0.3).to(device)
    keep[..., 7, :] = keep[..., 9, :300] = keep[..., 200] = False  # a blind row, a late one and a dead key
    mask = keep if kind == "boolean" else additive(keep) + torch.randn(keep.shape).to(q)
    if kind == "lowest":
        mask = mask.float().clamp(min=torch.finfo(torch.float32).min)
        mask[..., 7, :] = mask[..., 100, :] = torch.finfo(torch.float32).min
        mask[..., 200] = -torch.inf
    expected = reference(q, k, v, mask).nan_to_num()
    k[:, :, 200] = v[:, :, 200] = torch.nan
    out = run(kernel, q, k, v, mask, tile=PIPELINED, gpu=on_hopper(device))
    assert relative_error(out, expected) < TOLERANCE[kernel]
    assert out[:, :, 7].any() == (kind == "lowest")


def test_the_hot_loop_takes_a_block_whose_tiles_are_mostly_altered(device):
    bias = torch.zeros(1, 1, 192, 640, device=device)
    bias[..., :128, :] = torch.randn(128, 640)
    bias[..., 70, :] = -1e9  # too low to be turned into bits
    bias[..., 130] = -torch.inf
    schedules = block_mask_of(bias, 1, 640, PIPELINED, on_device, pair_loop=True).schedules[0, 0].tolist()
    assert [(each[0], each[1], each[-1]) for each in schedules] == [(9, 1, 1), (0, 10, 0), (9, 1, 0)]
