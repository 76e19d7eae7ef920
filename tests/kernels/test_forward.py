import dataclasses
import random

import pytest
import torch

from attention_pack.kernels.configs import config
from attention_pack.kernels.configs.tile import Tile
from attention_pack.kernels.dense.attention import attend
from attention_pack.kernels.launcher import launch, replay
from attention_pack.kernels.launcher.device import on_index
from attention_pack.kernels.operands.addressing import split_head
from attention_pack.system.gpu import detect, named
from support.hard_inputs import reference, relative_error
from support.kernel_calls import KERNELS, TOLERANCE, ladder_here, normal, run

pytestmark = pytest.mark.slow

every_kernel = pytest.mark.parametrize("kernel", KERNELS)


def assert_right(kernel, out, q, k, v, **options):
    expected = reference(q, k, v, enable_gqa=True, **options)
    assert (out.shape, out.dtype) == (expected.shape, q.dtype)
    assert relative_error(out, expected) < TOLERANCE[kernel]


@every_kernel
@pytest.mark.parametrize(
    ("size", "dtype"),
    [
        (5, torch.bfloat16),
        (40, torch.float16),
        (64, torch.float16),
        (80, torch.float16),
        (128, torch.bfloat16),
        (160, torch.float16),
        (192, torch.bfloat16),
        (256, torch.bfloat16),
    ],
)
def test_head_sizes(device, kernel, size, dtype):
    inputs = normal(device, 70, 511, size, heads=1, dtype=dtype)  # The last tile is all but full.
    before = [tensor.clone() for tensor in inputs]
    assert_right(kernel, run(kernel, *inputs), *inputs)
    assert all(map(torch.equal, inputs, before))


@pytest.mark.parametrize(
    ("size", "parts"), [(8, (16, 0)), (40, (32, 16)), (64, (64, 0)), (80, (64, 16)), (104, (128, 0))]
)
@pytest.mark.quick
def test_a_head_is_split_rather_than_padded(size, parts):
    assert split_head(size, 16) == parts


@every_kernel
def test_any_lengths_heads_and_causality(device, kernel):
    rng = random.Random(1)
    for seed in range(10):
        queries, keys = rng.choice([1, 17, 64, 131, 300]), rng.choice([1, 2, 77, 128, 257, 520])
        key_heads, group, causal = rng.choice([1, 2]), rng.choice([1, 1, 3]), rng.random() < 0.4
        inputs = normal(device, queries, keys, heads=key_heads * group, key_heads=key_heads, seed=seed)
        assert_right(kernel, run(kernel, *inputs, causal=causal), *inputs, is_causal=causal)


@every_kernel
def test_long_causal(device, kernel):
    inputs = normal(device, 600, 600, heads=1)
    assert_right(kernel, run(kernel, *inputs, causal=True), *inputs, is_causal=True)


@every_kernel
@pytest.mark.parametrize("scale", [0.05, 0.0, -0.1])
def test_scale(device, kernel, scale):
    inputs = normal(device, 40, 400, heads=1)
    assert_right(kernel, run(kernel, *inputs, scale=scale), *inputs, scale=scale)


VIEWS = {
    "contiguous": lambda t: t.contiguous(),
    "slice of a fused projection": lambda t: torch.cat([t, t, t], 3)[..., 64:128],
    "every other token": lambda t: t.repeat_interleave(2, 2)[:, :, ::2],
    "unaligned start": lambda t: torch.cat([t[..., :1], t, t[..., :7]], 3)[..., 1:65],
    "unaligned rows": lambda t: torch.cat([t, t[..., :3]], 3)[..., :64],
    "channels apart": lambda t: t.mT.contiguous().mT,
    "expanded batch": lambda t: t[:1].expand_as(t),
}


@every_kernel
@pytest.mark.quick
def test_views(device, kernel):
    for view in VIEWS.values():
        inputs = [view(tensor) for tensor in normal(device, 30, 400, batches=2, heads=1)]
        assert_right(kernel, run(kernel, *inputs), *inputs)


@every_kernel
def test_values_of_another_size(device, kernel):
    q, k, v = normal(device, 30, 511)
    assert_right(kernel, run(kernel, q, k, v[..., :24]), q, k, v[..., :24])


@every_kernel
@pytest.mark.parametrize("option", ["transposed_v", "descriptors", "lagged"])
def test_tile_options(device, kernel, option):
    gpu = detect(device) if device.type == "cuda" else named("sm90")
    inputs = normal(device, 70, 300, 40)
    assert_right(kernel, run(kernel, *inputs, tile=Tile(64, 32, 4, 2, **{option: True}), gpu=gpu), *inputs)


def test_a_lagged_mainloop_ends_each_run_of_a_mask(device):
    inputs = normal(device, 20, 640, heads=1)
    keep = (torch.arange(640, device=device) // 64 % 3 != 1).view(1, 1, 1, -1)
    assert_right("fa2", run("fa2", *inputs, keep, tile=Tile(64, 64, 4, 3, lagged=True)), *inputs, attn_mask=keep)


@every_kernel
def test_the_narrowest_tile(device, kernel):
    inputs = normal(device, 40, 127, heads=1)
    tile = Tile(32, 32 if kernel in ("sage_fp8", "sage_int8") else 16, 2, 1)  # 8-bit products are 32 deep.
    assert_right(kernel, run(kernel, *inputs, tile=tile), *inputs)


@pytest.mark.parametrize("kernel", ["fa2", "sage"])
def test_bf16_beyond_fp16s_range_survives_narrowing(device, kernel):
    q, k, v = normal(device, 40, 300, dtype=torch.bfloat16)
    inputs = q * 2**-20, k * 2**20, v * 2**30
    gpu = dataclasses.replace(detect(device), family="rdna2")
    assert_right(kernel, run(kernel, *inputs, tile=Tile(64, 32, 4, 1), gpu=gpu), *inputs)


@every_kernel
def test_a_long_launch_is_split_and_gives_the_same_bits(device, kernel, monkeypatch):
    inputs = normal(device, 300, 200)
    tile = Tile(64, 64, warps=4, stages=1)
    whole = run(kernel, *inputs, tile=tile)
    monkeypatch.setattr("attention_pack.kernels.launcher.watchdog.flops_per_launch", lambda gpu: 1)
    grids = []

    def counting(function, grid, *rest):
        if function is attend:
            grids.append(grid)
        launch.on_device(function, grid, *rest)

    assert torch.equal(run(kernel, *inputs, tile=tile, launch=counting), whole)
    assert len(grids) >= 6
    assert set(grids) == {(1, 1, 1)}


@every_kernel
@pytest.mark.parametrize("operand", range(3))
def test_nan_in_an_input_raises_the_flag(device, kernel, operand):
    inputs = normal(device, 20, 400, heads=1)
    flag = torch.zeros(1, dtype=torch.int32, device=device)
    run(kernel, *inputs, overflow=flag)
    assert flag.item() == 0
    inputs[operand][0, 0, 11, 3] = torch.nan
    out = run(kernel, *inputs, overflow=flag)
    assert flag.item() == 1
    assert not out.isfinite().all()
    torch.testing.assert_close(run(kernel, *inputs), out, rtol=0, atol=0, equal_nan=True)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("kernel", "size"),
    [*((kernel, size) for kernel in config.DENSE_KERNELS for size in (40, 64, 80, 128, 160, 256)), ("fa2", 512)],
)
def test_every_tile_of_this_gpus_ladders(device, kernel, size):
    tiles = {tile for keys in (1, None) for tile in ladder_here(device, kernel, size, keys)}
    inputs = normal(device, 300, 1023, size, dtype=torch.float16 if size % 128 else torch.bfloat16)
    for tile in tiles:
        assert_right(kernel, run(kernel, *inputs, tile=tile), *inputs)


@pytest.mark.gpu
@every_kernel
def test_new_lengths_compile_nothing(device, kernel):
    run(kernel, *normal(device, 100, 100))
    loaded = len(on_index(device.index).functions)
    for queries, keys, heads in [(1, 1, 1), (16, 77, 3), (1024, 1024, 16), (4097, 999, 1)]:
        run(kernel, *normal(device, queries, keys, heads=heads))
    assert len(on_index(device.index).functions) == loaded


@pytest.mark.gpu
@every_kernel
@pytest.mark.parametrize("masked", [False, True])
def test_a_replayed_call_uses_its_own_tensors(device, kernel, masked, monkeypatch):
    masks = [(torch.arange(3000, device=device) < kept).view(1, 1, 1, -1) if masked else None for kept in (9, 2000)]
    q, _, _ = normal(device, 3000, 3000)
    first = run(kernel, q, q, q, masks[0])
    kept = first.clone()
    monkeypatch.setattr(replay, "record", None)
    inputs = normal(device, 3000, 3000, seed=1)
    assert_right(kernel, run(kernel, *inputs, masks[1]), *inputs, attn_mask=masks[1])
    assert torch.equal(first, kept)


@pytest.mark.gpu
@every_kernel
def test_a_call_that_needs_preparing_is_not_replayed_as_it_came(device, kernel):
    q, k, v = normal(device, 300, 520)
    shifted = torch.cat([q.new_zeros(1), q.flatten()])[1:].view(q.shape)  # Only its address differs from a plain one.
    calls = [
        ((q.contiguous(), k, v), {}),
        ((shifted, k, v), {}),
        ((q, k, v[..., :60]), {}),
        ((q, k, v), {"scale": -0.1}),
        ((q, k, v), {"causal": True}),
    ]
    for inputs, options in calls * 2:
        out = run(kernel, *inputs, **options)
        assert_right(kernel, out, *inputs, scale=options.get("scale"), is_causal="causal" in options)


@pytest.mark.gpu
@every_kernel
def test_offsets_past_32_bits(device, kernel):
    tokens = 101_000
    fused = torch.randn(1, tokens, 3, 56, 128, device=device, dtype=torch.bfloat16)
    assert fused.numel() > 2**31
    q, k, v = fused[:, :, :, -2:].permute(2, 0, 3, 1, 4)
    k[:, :, -64:] = q[:, :, -64:]  # so that the last rows of K and V decide the last rows of the result
    assert_right(kernel, run(kernel, q, k, v)[:, :, -64:], q[:, :, -64:], k, v)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("kernel", "limit"),
    [
        ("fa2", 1.05),
        ("sage", 1.6),
        ("sage_fp8", 2.1),
        ("sage_int8", 2.15),
        ("fa2+fp16_sums", 2.1),
        ("sage+fp16_sums", 2.65),
    ],
)
@pytest.mark.parametrize(("tokens", "size"), [(1024, 64), (30_000, 128), (300_000, 128)])
def test_peak_memory_in_sizes_of_q(device, kernel, limit, tokens, size):
    q = torch.randn(1, tokens, 1, size, device=device, dtype=torch.bfloat16).transpose(1, 2)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_stats()["requested_bytes.all.current"]
    run(kernel, q, q, q)
    assert torch.cuda.memory_stats()["requested_bytes.all.peak"] - before <= limit * q.nbytes


@pytest.mark.gpu
def test_runs_on_the_tensors_gpu():
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    inputs = normal(torch.device("cuda", 1), 100, 400)
    assert_right("sage", run("sage", *inputs), *inputs)
    assert torch.cuda.current_device() == 0
