import pytest
import torch
import torch.nn.functional as F

from attention_pack.kernels.configs.tile import Tile
from attention_pack.kernels.launcher.launch import on_device
from attention_pack.kernels.operands.narrow import narrow
from support.hard_inputs import HARD_INPUTS, hard_input, reference, relative_error
from support.kernel_calls import KERNELS, TOLERANCE, ladder_here, normal, run

pytestmark = pytest.mark.slow

# comfy-kitchen 0.2.44 on these very inputs, measured on an H200. It does not run on a CPU.
KITCHEN_ERROR = {
    "plain": 0.0158,
    "77 keys": 0.0135,
    "huge v": 0.0159,
    "fp16 flat scores, v near 3000": 0.0013,
    "zero padding": 0.0149,
    "equal keys": 0.0081,
    "k offset": 0.0176,
    "q offset": 0.0317,
    "unbalanced channels": 0.0411,
    "outlier keys": 0.0228,
    "sharp scores": 0.0378,
}
every_kernel = pytest.mark.parametrize("kernel", KERNELS)
every_hard_input = pytest.mark.parametrize("name", HARD_INPUTS)


def error_on(kernel, name, device):
    """The kernel's error and SDPA's. The interpreter gets one head's last queries."""
    q, k, v = hard_input(name, device)
    tile = None
    if device.type == "cpu":
        q, k, v, tile = q[:, :1, -256:], k[:, :1], v[:, :1], Tile(256, 128, 4, 1)
    expected = reference(q, k, v)
    outputs = run(kernel, q, k, v, tile=tile), F.scaled_dot_product_attention(q, k, v)
    return [relative_error(out, expected) for out in outputs]


@every_hard_input
@pytest.mark.parametrize("kernel", ["fa2", "fa2+fp16_sums"])
def test_fa2_is_within_twice_sdpas_error(device, kernel, name):
    ours, sdpa = error_on(kernel, name, device)
    assert ours <= 2 * sdpa


@every_hard_input
@pytest.mark.parametrize(("kernel", "most"), [("sage", 1.05), ("sage+fp16_sums", 1.05), ("sage_int8", 1.25)])
def test_int8_is_near_comfy_kitchens_error(device, kernel, most, name):
    assert error_on(kernel, name, device)[0] <= most * KITCHEN_ERROR[name]


@every_hard_input
@pytest.mark.parametrize("kernel", ["sage_fp8", "sage_fp8+fp16_sums"])
def test_fp8_error(device, kernel, name):
    assert error_on(kernel, name, device)[0] < (0.05 if name == "sharp scores" else 0.04)


@every_kernel
def test_flat_scores_give_the_value_itself(device, kernel):
    zeros = torch.zeros(1, 1, 128, 128, dtype=torch.bfloat16, device=device)
    assert (run(kernel, zeros, zeros, zeros + 2000) == 2000).all()


def test_fp8_has_no_bias_on_flat_scores(device):
    q, k, v = normal(device, 64, 1024, heads=1)
    inputs = q * 0.02, k, v + 4
    assert abs((run("sage_fp8", *inputs).double() / reference(*inputs)).mean().item() - 1) < 1e-3


def test_fp8_rounding_averages_out_over_many_keys(device):
    if device.type == "cuda":
        ladder_here(device, "sage_fp8", 16)  # skips on a GPU without FP8
    keys = 65_536
    v = normal(device, 1, keys, 16, heads=1, dtype=torch.bfloat16)[2]
    v = v if device.type == "cuda" else v.float()
    rounded, scales = narrow(v, None, torch.float8_e4m3fn, on_device, per_channel=True, stages=1)
    scale, mean = scales.view(2, 16)
    error = rounded.float() * scale + mean - v
    assert error.mean(2).square().mean().sqrt() < 1.6 * error.std() / keys**0.5


@every_kernel
def test_a_zero_channel_of_v_stays_zero(device, kernel):
    q, k, v = normal(device, 20, 400)
    v[..., 7] = 0
    out = run(kernel, q, k, v)
    assert out.isfinite().all()
    assert not out[..., 7].any()


@every_kernel
@pytest.mark.parametrize(("size", "dtype"), [(64, torch.float16), (128, torch.bfloat16)])
@pytest.mark.parametrize("height", [3, 30, 3000])
def test_a_late_peak_that_overflows_the_fixed_anchor(device, kernel, size, dtype, height):
    q, k, v = normal(device, 20, 900, size, heads=1, dtype=dtype)
    k[:, :, 700] = q[:, :, 4] * height
    out, expected = run(kernel, q, k, v), reference(q, k, v)
    assert relative_error(out[:, :, 4], expected[:, :, 4]) < TOLERANCE[kernel]
    assert relative_error(out, expected) < 2 * TOLERANCE[kernel]


@every_kernel
def test_a_huge_key_does_not_flatten_its_neighbours(device, kernel):
    q, k, v = normal(device, 64, 512, heads=1)
    q[..., 0] = 3
    k[:, :, ::64] = 0
    k[:, :, ::64, 0] = -500  # It gets no weight, so the result is its neighbours' alone.
    assert relative_error(run(kernel, q, k, v), reference(q, k, v)) < TOLERANCE[kernel]


def test_widely_spread_fp16_scores(device):
    q, k, v = normal(device, 64, 600, heads=1)
    assert relative_error(run("fa2", q * 6, k * 6, v), reference(q * 6, k * 6, v)) < TOLERANCE["fa2"]


def test_a_weak_but_wide_tail_counts_beside_a_strong_first_key(device):
    q, k, v = normal(device, 16, 4096, heads=1)
    q, k = q * 0.1, k * 0.1
    q[..., 0], k[:, :, 0, 0] = 8, 8  # e^8 is about as much as all other keys together.
    assert relative_error(run("fa2", q, k, v + 1), reference(q, k, v + 1)) < TOLERANCE["fa2"]
