"""Hopper's own kernel. The interpreter cannot run it, so without that GPU only its sharing of work is tested."""

import collections
import dataclasses
import os
import random
import subprocess
import sys

import pytest
import torch

from attention_pack.kernels.configs.tile import Tile
from attention_pack.kernels.hopper import CONSUMER_COUNT
from attention_pack.kernels.hopper.jobs import share_out
from attention_pack.kernels.launcher import launch
from attention_pack.system.errors import UserError
from attention_pack.system.gpu import detect, named
from sandbox.locations import ROOT
from support.hard_inputs import HARD_INPUTS, hard_input, reference, relative_error, worst_row
from support.kernel_calls import TOLERANCE, normal, run
from support.small_kernels import note_jobs

TILE = Tile(64, 128, warps=4, stages=2, descriptors=True, teams=True)
both_kernels = pytest.mark.parametrize("kernel", ["fa2", "sage"])
both_dtypes = pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])


@pytest.fixture
def on_hopper(device):
    """`run`, which must end on Hopper's own kernel. With fewer `programs`, each gets several jobs."""
    gpu = detect(device)
    if gpu.family != "hopper":
        pytest.skip("needs a Hopper GPU")

    def run_on_hopper(*call, programs=gpu.compute_units, **options):
        started = []

        def noting(function, *rest):
            started.append(function.fn.__name__)
            launch.on_device(function, *rest)

        out = run(*call, tile=TILE, gpu=dataclasses.replace(gpu, compute_units=programs), launch=noting, **options)
        assert started[-1] == "attend_hopper"
        return out

    return run_on_hopper


@pytest.mark.parametrize("seed", range(12))
def test_each_block_of_queries_goes_to_one_consumer(device, seed):
    chance = random.Random(seed)
    first, blocks, programs = chance.randrange(9), chance.randint(1, 30), chance.choice((1, 5, 12))
    jobs = share_out(first, blocks, programs)
    notes = torch.full((jobs.count * CONSUMER_COUNT,), -1, dtype=torch.int32, device=device)
    launch.on_device(note_jobs, (min(jobs.count, programs), 1, 1), (notes, *jobs), {}, {})
    wanted = [n // 3 * 1000 + n % 3 * 192 + row for n in range(first, first + blocks) for row in (0, 64, 128)]
    assert collections.Counter(notes[notes >= 0].tolist()) == collections.Counter(wanted)
    assert -(-jobs.count // programs) == -(-blocks // programs)


@pytest.mark.parametrize(("blocks", "jobs"), [(264, 264), (308, 396), (312, 360), (331, 331), (5, 15)])
def test_a_thin_last_round_is_spread_over_the_gpu(blocks, jobs):
    assert share_out(0, blocks, 132).count == jobs


def last_kernel(kernel="fa2", arch="sm90", size=128, dtype=torch.float16, view=lambda each: each, **options):
    started = []
    tokens = view(torch.empty(2, 2, 300, size, dtype=dtype, device="meta"))
    run(kernel, tokens, tokens, tokens, tile=TILE, gpu=named(arch), launch=lambda *it: started.append(it[0]), **options)
    return started[-1].fn.__name__


@pytest.mark.parametrize(
    "change",
    [
        {"kernel": "sage_fp8"},
        {"arch": "sm120"},
        {"arch": "gfx1201"},
        {"size": 136},
        {"dtype": torch.float32},
        {"view": lambda each: each[:1].expand_as(each)},
        {"causal": True},
        {"scale": 0.0},
        {"mask": torch.empty(1, 1, 300, 300, dtype=torch.bool, device="meta")},
    ],
    ids=lambda change: next(iter(change)),
)
def test_the_portable_kernel_makes_the_calls_that_hoppers_cannot(change):
    assert last_kernel() == "attend_hopper"
    assert last_kernel(**change) == "attend"


@pytest.mark.slow
def test_no_other_kernel_depends_on_gluon():
    script = (
        "import runpy, sys; runpy.run_path(sys.argv[1])['load_package']()\n"
        "from attention_pack.kernels import forward; from attention_pack.kernels.launcher import cross_compile\n"
        "cross_compile.settle_cache_keys()\n"
        "print(*(name for name in sys.modules if name.startswith('attention_pack.kernels.hopper')))"
    )
    clean = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    loaded = subprocess.check_output([sys.executable, "-c", script, ROOT / "__main__.py"], env=clean, text=True)
    assert loaded.split() == ["attention_pack.kernels.hopper"]


def test_a_tile_of_another_size_is_refused():
    with pytest.raises(UserError, match="teams = true needs block_m = 64, block_n = 128"):
        dataclasses.replace(TILE, block_m=128)


@pytest.mark.gpu
@both_kernels
@pytest.mark.parametrize("size", [40, 128])
def test_any_lengths_heads_and_number_of_programs(device, on_hopper, kernel, size):
    chance = random.Random(size)
    for seed in range(40):
        queries, keys = chance.choice([1, 64, 131, 192, 700]), chance.choice([1, 77, 128, 257, 1024])
        batches, key_heads, group = chance.choice([1, 2]), chance.choice([1, 3]), chance.choice([1, 2])
        heads = {"batches": batches, "heads": key_heads * group, "key_heads": key_heads}
        inputs = normal(device, queries, keys, size, **heads, seed=seed)
        scale = chance.choice([None, 0.05, -0.1])
        out = on_hopper(kernel, *inputs, scale=scale, programs=chance.choice([1, 2, 5, 7, 132]))
        assert worst_row(out, reference(*inputs, scale=scale, enable_gqa=True)) < 4 * TOLERANCE[kernel]


@pytest.mark.gpu
@both_kernels
def test_values_of_another_size_in_a_split_launch(device, on_hopper, kernel, monkeypatch):
    monkeypatch.setattr("attention_pack.kernels.launcher.watchdog.flops_per_launch", lambda gpu: 2e8)
    q, k, v = normal(device, 1000, 511, 96)
    out = on_hopper(kernel, q, k, v[..., :24], programs=2)
    assert relative_error(out, reference(q, k, v[..., :24])) < TOLERANCE[kernel]


@pytest.mark.gpu
@both_kernels
@pytest.mark.parametrize("name", HARD_INPUTS)
def test_hard_inputs_lose_no_more_than_on_the_portable_kernel(device, on_hopper, kernel, name):
    inputs = hard_input(name, device)
    expected = reference(*inputs)
    portable = relative_error(run(kernel, *inputs, tile=dataclasses.replace(TILE, teams=False)), expected)
    assert relative_error(on_hopper(kernel, *inputs), expected) < 1.2 * portable + 1e-4


@pytest.mark.gpu
@both_kernels
@pytest.mark.parametrize("hidden", [None, -torch.inf, torch.finfo(torch.float16).min])
def test_key_masks_that_differ_by_batch_and_head(device, on_hopper, kernel, hidden):
    chance = random.Random(0)
    for keys in (100, 640, 1500):
        q, k, v = normal(device, 400, keys, 104, batches=2, heads=4, key_heads=2)
        keep = torch.ones(2, 4, 1, keys, dtype=torch.bool, device=device)
        for row in keep.view(8, keys):
            for start in chance.sample(range(1, keys), 2):
                row[start : start + chance.choice((1, 50, 300))] = False
        mask = keep if hidden is None else torch.randn(keep.shape).to(q).masked_fill(~keep, hidden)
        expected = reference(q, k, v, mask, enable_gqa=True)
        bias = torch.where(keep, 0 if hidden is None else mask.float(), -torch.inf)
        expected_lse = (q.float() @ k.float().repeat_interleave(2, 1).mT / 104**0.5 + bias).logsumexp(3)
        dead = ~keep.unflatten(1, (2, 2)).any(2).mT
        k, v = k.masked_fill(dead, torch.nan), v.masked_fill(dead, torch.nan)
        lse = torch.empty_like(expected_lse)
        out = on_hopper(kernel, q, k, v, mask, lse=lse, programs=5)
        assert worst_row(out, expected) < 4 * TOLERANCE[kernel]
        torch.testing.assert_close(lse, expected_lse, atol=0.05, rtol=0)


@pytest.mark.gpu
@both_kernels
def test_rows_with_no_key_are_zero_and_rows_of_the_lowest_float_average(device, on_hopper, kernel):
    q, k, v = normal(device, 70, 300, 128, batches=3, dtype=torch.bfloat16)
    mask = torch.tensor([-torch.inf, torch.finfo(q.dtype).min, 0]).to(q).view(3, 1, 1, 1).repeat(1, 1, 1, 300)
    out = on_hopper(kernel, q, k, v, mask, programs=1)
    assert not out[0].any()
    assert relative_error(out[1], v[1].double().mean(1, keepdim=True).expand_as(out[1])) < TOLERANCE[kernel]
    assert relative_error(out[2], reference(q, k, v)[2]) < TOLERANCE[kernel]
    assert not on_hopper(kernel, q, k, v, mask == 0)[:2].any()


@pytest.mark.gpu
@both_dtypes
@pytest.mark.parametrize("sharpness", [3, 30, 300])
def test_warps_whose_anchors_rise_at_different_tiles(device, on_hopper, dtype, sharpness):
    q, k, v = normal(device, 600, 4000, 128, dtype=dtype)
    q[:, :, ::37] *= sharpness
    assert worst_row(on_hopper("fa2", q, k, v, programs=2), reference(q, k, v)) < 0.01


@pytest.mark.gpu
@both_dtypes
@pytest.mark.parametrize("sign", [1, -1])
def test_scores_too_large_for_a_fused_rounding(device, on_hopper, dtype, sign):
    """Two far keys tie for the top, and only one channel counts, so that float32 holds each product exactly."""
    q, k, v = normal(device, 200, 1000, 128, dtype=dtype)
    q[..., 1:] = 0
    q[..., 0] = torch.logspace(1, 4.7, 200)
    k[..., 0] = sign * 40_000
    k[:, :, [300, 900], 0] += 4096
    assert worst_row(on_hopper("fa2", q, k, v), reference(q, k, v)) < 0.01


@pytest.mark.gpu
@both_kernels
@pytest.mark.parametrize("operand", range(3))
def test_nan_in_an_input_raises_the_flag(device, on_hopper, kernel, operand):
    inputs = normal(device, 200, 400, 128)
    flag = torch.zeros(1, dtype=torch.int32, device=device)
    on_hopper(kernel, *inputs, overflow=flag)
    assert flag.item() == 0
    inputs[operand][0, 1, 150, 3] = torch.nan
    assert not on_hopper(kernel, *inputs, overflow=flag).isfinite().all()
    assert flag.item() == 1


@pytest.mark.gpu
@both_kernels
def test_a_full_gpu_gives_the_same_bits_every_time(device, on_hopper, kernel):
    q, k, v = normal(device, 4608, 4600, 128, heads=24, dtype=torch.bfloat16)
    q[:, :, ::50] *= 8
    bias = torch.randn(1, 1, 1, 4600).to(q).masked_fill(torch.rand(4600, device=device) < 0.003, -torch.inf)
    for mask in (None, bias):
        first = on_hopper(kernel, q, k, v, mask)
        assert all(torch.equal(run(kernel, q, k, v, mask, tile=TILE), first) for _ in range(50))
