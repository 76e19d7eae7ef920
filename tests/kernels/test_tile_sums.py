"""What is particular to the precisions that sum each tile's P·V apart, in INT32 or fp16."""

import pytest
import torch

from attention_pack.kernels.launcher import unsigned_ptx
from support.hard_inputs import reference, relative_error, worst_row
from support.kernel_calls import TOLERANCE, normal, run

pytestmark = pytest.mark.slow
every_kernel = pytest.mark.parametrize("kernel", ["sage_int8", "fa2+fp16_sums", "sage+fp16_sums", "sage_fp8+fp16_sums"])


@every_kernel
@pytest.mark.parametrize("factor", [6, 200, 1e6])
def test_a_huge_row_of_v_does_not_flatten_the_others(device, kernel, factor):
    q, k, v = normal(device, 32, 1536, heads=1, dtype=torch.bfloat16)
    q[..., 0], k[:, :, 70::700, 0] = 4, -60  # These keys get no weight, so the result is the others' alone.
    v[:, :, 70::700] *= factor
    assert relative_error(run(kernel, q, k, v), reference(q, k, v)) < 1.3 * TOLERANCE[kernel]


@every_kernel
def test_a_huge_row_of_v_counts(device, kernel):
    q, k, v = normal(device, 32, 700, heads=1, dtype=torch.bfloat16)
    v[:, :, [5, 300, 699]] *= 200
    assert relative_error(run(kernel, q, k, v), reference(q, k, v)) < TOLERANCE[kernel]


@every_kernel
def test_loud_and_offset_channels_of_v_do_not_flatten_the_others(device, kernel):
    q, k, v = normal(device, 32, 700, heads=1, dtype=torch.bfloat16)
    v[..., 0] *= 1000
    v[..., 1] += 100
    out, expected = run(kernel, q, k, v), reference(q, k, v)
    for channels in (slice(0, 1), slice(1, 2), slice(2, None)):
        assert relative_error(out[..., channels], expected[..., channels]) < 1.3 * TOLERANCE[kernel]


@every_kernel
def test_the_largest_weights_on_the_largest_values_overflow_no_sum(device, kernel):
    """V is at its peak in every key of the half that is attended to, and its mean is 0."""
    q, k, v = (torch.zeros(1, 1, count, 64, dtype=torch.float16, device=device) for count in (16, 1024, 1024))
    q[..., 0], k[:, :, :512, 0] = 16, 16
    v[:, :, :512], v[:, :, 512:] = 60_000, -60_000
    assert worst_row(run(kernel, q, k, v), reference(q, k, v)) < TOLERANCE[kernel]


@every_kernel
def test_tiles_of_uneven_keys_anywhere_are_each_added_once(device, kernel):
    generator = torch.Generator().manual_seed(0)
    for _ in range(2):
        q, k, v = normal(device, 16, 2800, 32, heads=1)
        faint_key, both, loud_value = torch.randint(2800, (3,), generator=generator).tolist()
        k[:, :, [faint_key, both]] *= 0.01
        v[:, :, [loud_value, both]] *= 500
        lse = torch.empty(1, 1, 16, device=device)
        assert relative_error(run(kernel, q, k, v, lse=lse), reference(q, k, v)) < TOLERANCE[kernel]
        assert (lse - (q.double() @ k.double().mT * 32**-0.5).logsumexp(3)).abs().max() < 0.01


def test_weights_that_round_to_zero_stand_for_the_mean_of_v(device):
    q, k, v = normal(device, 16, 16_384, 32, heads=1)
    q, k = q * 0.05, k * 0.5
    q[..., 0], k[:, :, ::64, 0] = 8, 4.6  # The others weigh a 670th of these each, and a tenth of the whole.
    error = run("sage_int8", q, k, v) - reference(q, k, v)
    assert error.square().mean().sqrt() < 0.004  # The mean of 64 rows would be off by three times as much.


PTX = """.version 8.7
.loc 1 5 0
{mark}prmt.b32 r;
.loc 2 7 0
mma.s32.s8.s8 scores;
.loc 1 9 0
mma.s32.s8.s8 values;
.file 1 "C:/Attention Pack/kernels/{name}.py"
.file 2 "C:/Attention Pack/kernels/common/softmax.py"
"""


def test_only_the_products_of_unsigned_bytes_are_retyped():
    retyped = unsigned_ptx.retyped(PTX.format(mark=unsigned_ptx.MARK, name="unsigned"))
    assert retyped == PTX.format(mark="", name="unsigned").replace("s8.s8 values", "u8.s8 values")


def test_a_listing_that_hides_those_products_is_refused():
    with pytest.raises(RuntimeError, match="which products are unsigned"):
        unsigned_ptx.retyped(PTX.format(mark=unsigned_ptx.MARK, name="other"))
