"""The real launchers and the shipped Radeon configs, compiled and then run on the emulator."""

import pytest
import torch

from attention_pack.kernels.configs.tile_choice import ladder, pinned_32x16, short_tile
from attention_pack.kernels.forward import SHORTEST_FP16_INTERVAL, SHORTEST_INTERVAL
from attention_pack.system.gpu import named
from support import radeon
from support.emulator.assembly import EmulationError
from support.hard_inputs import hard_input, reference, relative_error

FP16, BF16 = torch.float16, torch.bfloat16
on_each_radeon = pytest.mark.parametrize("arch", ["gfx1030", "gfx1100", "gfx1201"])


def choose(arch, backend, head_size):
    if backend == "sage_32x16":
        return "sage", pinned_32x16(named(arch), head_size)[0]
    tiles = ladder(named(arch).family, backend.removesuffix("_32x16"), head_size)
    return backend.removesuffix("_32x16"), tiles[-1 if backend.endswith("_32x16") else 0]


def normal(dtype, head_size, queries=37, keys=117, heads=1, key_heads=1):
    """In ComfyUI's layout. The keys fill enough tiles for the fast loop, and end in a ragged one."""
    generator = torch.Generator().manual_seed(head_size)
    shapes = (queries, heads), (keys, key_heads), (keys, key_heads)
    return [torch.randn(1, *shape, head_size, generator=generator).to(dtype).transpose(1, 2) for shape in shapes]


@pytest.fixture
def attend(compiling):
    def call(arch, backend, q, k, v, *mask, **options):
        return compiling(radeon.attention, arch, *choose(arch, backend, q.shape[3]), q, k, v, *mask, **options)

    return call


def assert_right(result, expected, backend, dtype):
    assert result.out.dtype == dtype
    assert relative_error(result.out, expected) < radeon.tolerance(backend.removesuffix("_32x16"), dtype)
    assert not result.overflow


@on_each_radeon
@pytest.mark.parametrize(
    ("backend", "dtype", "head_size"),
    [
        *((backend, dtype, size) for backend in ("fa2", "sage") for dtype in (FP16, BF16) for size in (64, 128)),
        ("sage_32x16", FP16, 64),
        ("sage_32x16", BF16, 128),
        ("fa2_32x16", BF16, 64),
        ("fa2", FP16, 40),
        ("sage", FP16, 80),
    ],
)
def test_ragged_lengths(attend, arch, backend, dtype, head_size):
    q, k, v = normal(dtype, head_size)
    result = attend(arch, backend, q, k, v)
    assert_right(result, reference(q, k, v), backend, dtype)
    ran = [launch.name for launch in result.launches]
    assert ran[-1] == "attend"
    assert ("quantize_rows" in ran) == backend.startswith("sage")


@on_each_radeon
def test_causal_grouped_heads_over_several_programs(attend, arch):
    q, k, v = normal(FP16, 64, queries=141, keys=141, heads=2)
    result = attend(arch, "fa2", q, k, v, causal=True)
    assert_right(result, reference(q, k, v, is_causal=True, enable_gqa=True), "fa2", FP16)


@on_each_radeon
def test_padding_may_hold_anything(attend, arch):
    q, k, v = normal(BF16, 64, keys=170)
    mask = (torch.arange(170) < 107).view(1, 1, 1, -1)
    expected = reference(q, k, v, mask)
    k[:, :, 107:], v[:, :, 107:] = torch.nan, torch.inf
    assert_right(attend(arch, "sage", q, k, v, mask), expected, "sage", BF16)


@on_each_radeon
def test_an_additive_mask_with_the_lowest_number(attend, arch):
    q, k, v = normal(FP16, 128, keys=136)
    mask = torch.zeros(1, 1, 37, 136, dtype=FP16)
    mask[..., 96:] = torch.randn(37, 40, generator=torch.Generator().manual_seed(0))
    mask[:, :, ::3, 110:] = torch.finfo(FP16).min
    assert_right(attend(arch, "fa2", q, k, v, mask), reference(q, k, v, mask), "fa2", FP16)


@on_each_radeon
def test_a_bias_per_key(attend, arch):
    q, k, v = normal(BF16, 128)
    bias = torch.randn(1, 1, 1, 117, generator=torch.Generator().manual_seed(0)).to(BF16)
    assert_right(attend(arch, "sage", q, k, v, bias), reference(q, k, v, bias), "sage", BF16)


@pytest.mark.quick
def test_a_bias_per_key_on_a_chip_with_fewer_registers(attend):
    q, k, v = normal(FP16, 128)
    bias = torch.randn(1, 1, 1, 117, generator=torch.Generator().manual_seed(0)).half()
    assert_right(attend("gfx1103", "fa2", q, k, v, bias), reference(q, k, v, bias), "fa2", FP16)


@on_each_radeon
def test_a_ragged_boolean_mask_with_an_empty_row(attend, arch):
    q, k, v = normal(FP16, 64)
    mask = torch.rand(1, 1, 37, 117, generator=torch.Generator().manual_seed(0)) > 0.3
    mask[:, :, 5] = False
    result = attend(arch, "sage_32x16", q, k, v, mask)
    assert_right(result, reference(q, k, v, mask), "sage", FP16)
    assert not result.out[:, :, 5].any()


@on_each_radeon
@pytest.mark.parametrize(
    ("backend", "name", "bound"),
    [
        ("sage", "huge v", 0.015),
        ("sage_32x16", "huge v", 0.015),
        ("fa2", "huge v", 0.004),
        ("sage", "fp16 flat scores, v near 3000", 0.0003),
        ("fa2", "fp16 flat scores, v near 3000", 0.0003),
        ("sage", "outlier keys", 0.024),
        ("sage", "sharp scores", 0.05),
    ],
)
def test_hard_inputs(attend, arch, backend, name, bound):
    q, k, v = hard_input(name, "cpu", (1, 1, 117, 128))
    result = attend(arch, backend, q[:, :, :32], k, v)
    assert relative_error(result.out, reference(q[:, :, :32], k, v)) < bound
    assert not result.overflow


@on_each_radeon
@pytest.mark.parametrize("dtype", [FP16, BF16])
def test_a_late_key_that_overflows_the_fixed_anchor(attend, arch, dtype):
    q, k, v = normal(dtype, 64, queries=16, keys=230)
    k[:, :, 200] = q[:, :, 0] * 20
    assert_right(attend(arch, "fa2", q, k, v), reference(q, k, v), "fa2", dtype)


@on_each_radeon
def test_an_overflow_in_a_later_interval(attend, arch):
    q, k, v = normal(FP16, 16, queries=16, keys=2 * SHORTEST_FP16_INTERVAL + 5)
    k[:, :, 2000] = q[:, :, 0] * 8
    assert_right(attend(arch, "fa2", q, k, v), reference(q, k, v), "fa2", FP16)


@on_each_radeon
def test_biases_and_gaps_on_both_sides_of_an_overflow(attend, arch):
    q, k, v = normal(BF16, 16, queries=16, keys=2 * SHORTEST_INTERVAL + 5)
    k[:, :, 500] = q[:, :, 0] * 40
    bias = torch.randn(1, 1, 1, k.shape[2], generator=torch.Generator().manual_seed(0)).to(BF16)
    bias[..., 200:300] = bias[..., 1100:1200] = -torch.inf
    assert_right(attend(arch, "fa2", q, k, v, bias), reference(q, k, v, bias), "fa2", BF16)


@on_each_radeon
@pytest.mark.parametrize(("head_size", "frames"), [(40, 16), (80, 24), (160, 32)])
def test_short_sequences(compiling, arch, head_size, frames):
    q, k, v = normal(FP16, head_size, queries=frames, keys=frames, heads=2, key_heads=2)
    result = compiling(radeon.attention, arch, "fa2", short_tile(named(arch), head_size), q, k, v)
    assert_right(result, reference(q, k, v), "fa2", FP16)


@on_each_radeon
def test_flat_scores_on_large_values_are_exact(attend, arch):
    q = k = torch.zeros(1, 1, 128, 128, dtype=BF16)
    v = torch.full_like(q, 2000)
    assert torch.equal(attend(arch, "sage", q[:, :, :32], k, v).out, v[:, :, :32])


@pytest.mark.parametrize(("block_n", "overflows"), [(64, True), (16, False)])
def test_stock_sageattention_overflows_by_its_tile(compiling, block_n, overflows):
    q, k, v = normal(FP16, 64, queries=32, keys=64)
    assert compiling(radeon.sageattention, "gfx1100", q * 0.01, k, v + 2000, block_n=block_n).overflow == overflows


@on_each_radeon
def test_a_nan_raises_the_overflow_flag(attend, arch):
    q, k, v = normal(FP16, 64)
    k[0, 0, 50, 3] = torch.nan
    assert attend(arch, "sage", q, k, v).overflow


@on_each_radeon
def test_rows_past_32_bit_offsets(compiling, arch):
    q, k, v = normal(FP16, 64, keys=300)
    result = compiling(radeon.attention_on_far_rows, arch, *choose(arch, "fa2", 64), q, k, v)
    assert_right(result, reference(q, k, v), "fa2", FP16)


@pytest.mark.parametrize(("backend", "dtype", "head_size"), [("sage_fp8", BF16, 128), ("sage_fp8_32x16", FP16, 64)])
def test_fp8_on_rdna4(attend, backend, dtype, head_size):
    q, k, v = normal(dtype, head_size)
    v[..., 7] = 0
    result = attend("gfx1201", backend, q, k, v)
    assert_right(result, reference(q, k, v), backend, dtype)
    assert not result.out[..., 7].any()
    assert result.launches[-1].issued["v_wmma_f32_16x16x16_fp8_fp8"]


NO_BARRIERS = r"\ts_barrier.*\n", ""
PLANTED_FAULTS = {
    "no barriers on RDNA2": ("gfx1030", "attend", *NO_BARRIERS),
    "no barriers on RDNA3": ("gfx1100", "attend", *NO_BARRIERS),
    "no barriers on RDNA4": ("gfx1201", "attend", *NO_BARRIERS),
    "no barriers in the preparation": ("gfx1100", "transpose_rows", *NO_BARRIERS),
    "INT8 read as unsigned": ("gfx1201", "attend", r"neg_lo:\[1,1,0\]", "neg_lo:[1,0,0]"),
    "fp16 read as bf16": ("gfx1100", "attend", "16x16x16_f16", "16x16x16_bf16"),
    "a dot product that forgets its sum": ("gfx1030", "attend", r"v_dot4c_i32_i8 (.*)", r"v_dot4_i32_i8 \1, 0"),
    "masked lanes that load": ("gfx1100", "transpose_rows", "0x7ffffffe", "0xffffffff"),
    "shared memory overrun": ("gfx1201", "attend", r"(ds_store_b128 [^o\n]*)\n", r"\1 offset:65000\n"),
    "rows that do not swap halves": ("gfx1100", "attend", "v_permlanex16", "v_permlane16"),
    "scales that are never stored": ("gfx1201", "quantize_rows", r"\tbuffer_store_b32.*\n", ""),
}


@pytest.mark.parametrize("name", PLANTED_FAULTS)
def test_a_planted_fault_fails(attend, name):
    """`test_ragged_lengths` passes this very call without the fault."""
    arch, *fault = PLANTED_FAULTS[name]
    q, k, v = normal(FP16, 64)
    try:
        error = relative_error(attend(arch, "sage", q, k, v, fault=tuple(fault)).out, reference(q, k, v))
    except EmulationError as stop:
        if "unknown" in str(stop):  # which would be a slip in the planting, not a catch
            raise
        error = float("inf")
    assert not error < 10 * radeon.tolerance("sage", FP16)


@pytest.mark.parametrize(("arch", "backend"), [("gfx1030", "fa2"), ("gfx1030", "sage"), ("gfx1201", "sage_fp8")])
def test_float32_beyond_the_range_of_fp16(attend, arch, backend):
    q, k, v = normal(torch.float32, 64)
    q, k, v = q * 1e-6, k * 1e6, v * 1e9
    assert_right(attend(arch, backend, q, k, v), reference(q, k, v), backend, torch.float32)


@pytest.mark.parametrize(("dtype", "head_size"), [(BF16, 128), (FP16, 64)])
def test_both_products_in_int8_on_rdna4(attend, dtype, head_size):
    q, k, v = normal(dtype, head_size, keys=270)
    v[:, :, 70] *= 50
    result = attend("gfx1201", "sage_int8", q, k, v)
    assert_right(result, reference(q, k, v), "sage_int8", dtype)
    assert {opcode for opcode in result.launches[-1].issued if "wmma" in opcode} == {"v_wmma_i32_16x16x16_iu8"}
