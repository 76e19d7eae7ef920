"""Scores far above the fixed anchor: the result stays right, and little work is done twice."""

import random
from unittest import mock

import pytest
import torch

from attention_pack.kernels.configs.tile import Tile
from attention_pack.kernels.forward import SHORTEST_FP16_INTERVAL as INTERVAL
from attention_pack.kernels.forward import check_interval
from attention_pack.kernels.launcher.launch import INTERPRETING
from attention_pack.system.gpu import named
from support.hard_inputs import reference, worst_row
from support.kernel_calls import normal, run

pytestmark = pytest.mark.slow

INTERVALS = 3
KEYS = INTERVALS * INTERVAL
TILE = Tile(64, 128, warps=4, stages=2)
WORST_ROW = {torch.float16: 0.002, torch.bfloat16: 0.01}
# The interpreter can also run AMD's mainloop.
in_both_loops = pytest.mark.parametrize("gpu", [None, named("gfx1100")] if INTERPRETING else [None])


def with_peaks(device, dtype, peaks, queries=24):
    """`peaks` maps a query to (key, nats) pairs. Each such query has a channel of its own to find its keys by."""
    q, k, v = normal(device, queries, KEYS, heads=1, dtype=dtype)
    q[..., :queries] = k[..., :queries] = 0
    for row, found in peaks.items():
        q[0, 0, row, row] = 8
        for key, nats in found:
            k[0, 0, key, row] = nats
    return q, k, v


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("masking", ["none", "gaps", "bias"])
@pytest.mark.parametrize("seed", range(3))
@in_both_loops
def test_every_row_is_right_wherever_its_peaks_are(device, gpu, dtype, masking, seed):
    chance = random.Random(seed)
    heights = (9, 12, 13, 14, 15, 17, 30) if dtype == torch.float16 else (40, 45, 68, 72, 75, 95, 300)
    # No peak comes before the seed's interval, so each interval is once the first to overflow.
    places = range(max(seed * INTERVAL, TILE.block_n), KEYS)
    peaks = {row: [(chance.choice(places), chance.choice(heights)) for _ in range(row % 4)] for row in range(24)}
    q, k, v = with_peaks(device, dtype, peaks)
    bias = torch.zeros(1, 1, 1, KEYS, device=device, dtype=dtype)
    if masking != "none":
        bias[..., 700:1100] = bias[..., 3000:3010] = -torch.inf
    if masking == "bias":
        bias += torch.randn(KEYS).to(bias)
    mask = {"none": None, "gaps": bias == 0, "bias": bias}[masking]
    lse = q.new_empty(q.shape[:3], dtype=torch.float32)

    out = run("fa2", q, k, v, mask, tile=TILE, gpu=gpu, lse=lse)
    assert worst_row(out, reference(q, k, v, bias)) < WORST_ROW[dtype]
    torch.testing.assert_close(lse, (q.float() @ k.float().mT / 8 + bias).logsumexp(3), atol=0.005, rtol=0)


@pytest.mark.parametrize(("kernel", "lagged", "most"), [("fa2", True, 0.002), ("sage", False, 0.1)])
def test_a_row_that_did_not_overflow_gets_its_interval_once(device, kernel, lagged, most):
    q, k, v = with_peaks(device, torch.float16, {3: [(2000, 20)]})
    v[:, :, INTERVAL : 2 * INTERVAL] += 1
    out = run(kernel, q, k, v, tile=Tile(64, 64, 4, 3, lagged=lagged))
    assert worst_row(out, reference(q, k, v)) < most


def test_a_heavy_past_is_not_dropped_for_one_peak(device):
    """A thousand keys stand just under fp16's overflow, and a later one just over it."""
    q, k, v = with_peaks(device, torch.float16, {0: [*((key, 5.5) for key in range(200, 1200)), (4000, 14.5)]})
    v[:, :, 200:1200] += 3
    assert worst_row(run("fa2", q, k, v, tile=TILE), reference(q, k, v)) < WORST_ROW[torch.float16]


def products_made(gpu, q, k, v):
    from triton.runtime.interpreter import interpreter_builder as builder

    with mock.patch.object(builder, "create_dot", wraps=builder.create_dot) as dot:
        run("fa2", q, k, v, tile=TILE, gpu=gpu)
    return dot.call_count


@pytest.mark.skipif(not INTERPRETING, reason="counts the interpreter's products")
@pytest.mark.parametrize(("dtype", "nats"), [(torch.float16, 30), (torch.bfloat16, 100)])
@in_both_loops
def test_an_overflow_costs_one_interval_and_a_peak_on_the_own_key_nothing(device, gpu, dtype, nats):
    flat = products_made(gpu, *with_peaks(device, dtype, {}))
    everywhere = {row: [(200 + row * 180, nats)] for row in range(24)}
    one_interval = 2 * check_interval(KEYS, TILE, dtype == torch.float16)
    assert products_made(gpu, *with_peaks(device, dtype, everywhere)) == flat + one_interval
    assert products_made(gpu, *with_peaks(device, dtype, {5: [(KEYS - 1, nats)]})) == flat + one_interval

    q, k, v = normal(device, 320, 512, heads=1, dtype=dtype)
    flat = products_made(gpu, q, k, v)
    k[:, :, :320] += q * nats / 8
    assert products_made(gpu, q, k, v) == flat
