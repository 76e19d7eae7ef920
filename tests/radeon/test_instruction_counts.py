"""The inner loop beside sageattention 1.0.6 patched to 32×16. `pytest -s` prints the docs' figures."""

import pytest
import torch

from attention_pack.kernels.configs.tile_choice import ladder, pinned_32x16
from attention_pack.system.gpu import named
from support.ceilings import radeon_loop
from support.radeon import PAIRS, attention, loop_cost

# What is counted, and the most that `sage_triton` may issue for each that the peer issues.
TARGETS = {
    ("gfx1030", 64): ("instructions", 1.0),
    ("gfx1030", 128): ("instructions", 0.5),
    **{(arch, head_size): ("other", 0.6) for arch in ("gfx1100", "gfx1201") for head_size in (64, 128)},
}
SHARP = {("gfx1030", 64): 1.0}


@pytest.mark.parametrize(("arch", "head_size"), TARGETS)
def test_sage_issues_less_than_the_patched_peer(compiling, arch, head_size):
    counted, most = TARGETS[arch, head_size]
    gpu = named(arch)
    tile = ladder(gpu.family, "sage", head_size)[0]
    peer = compiling(loop_cost, arch, "sageattention", pinned_32x16(gpu, head_size)[0], head_size, torch.float16)
    print(f"\n{arch}, head size {head_size}\n  sageattention  {peer}")

    for dtype, sharp in ((torch.float16, False), (torch.bfloat16, False), (torch.float16, True)):
        ours = compiling(loop_cost, arch, "sage", tile, head_size, dtype, sharp)
        ratio = getattr(ours, counted) / getattr(peer, counted)
        print(f"  {'sharp fp16' if sharp else dtype!s:14} {ours}: {ratio:.3f}")
        assert ours.multiply_adds == 2 * head_size * PAIRS  # Both products, wholly and once, on those instructions.
        assert ours.scratch_bytes == 0
        assert ours.global_bytes < peer.global_bytes
        assert ours.bank_cycles < peer.bank_cycles
        assert ratio <= (SHARP.get((arch, head_size), 0.6) if sharp else most)


@pytest.mark.parametrize(("arch", "most"), [("gfx1030", 696), ("gfx1100", 144), ("gfx1201", 92)])
def test_fa2_does_both_products_on_matrix_instructions_and_little_else(compiling, arch, most):
    cost = compiling(loop_cost, arch, "fa2", ladder(named(arch).family, "fa2", 128)[0], 128, torch.bfloat16)
    print(f"\n{arch}, fa2: {cost}")
    assert cost.multiply_adds == 2 * 128 * PAIRS
    assert cost.other <= most


@pytest.mark.parametrize(("arch", "most"), [("gfx1030", 380), ("gfx1100", 150), ("gfx1201", 118)])
def test_a_mild_bias_per_key_takes_the_hot_loop(compiling, arch, most):
    tile = ladder(named(arch).family, "sage", 128)[0]
    none, mild, large = (
        compiling(loop_cost, arch, "sage", tile, 128, torch.bfloat16, bias=bias).other for bias in (0.0, 1.0, 20_000.0)
    )
    print(f"\n{arch}: {none:.0f} other instructions with no bias, {mild:.0f} with a mild one, {large:.0f} with a large")
    assert none < mild <= most < large


@pytest.mark.parametrize("arch", ["gfx1100", "gfx1201"])
def test_an_overflow_in_a_call_of_one_interval_costs_one_more_pass(compiling, arch):
    tile, generator = ladder(named(arch).family, "sage", 64)[0], torch.Generator().manual_seed(0)
    q, k, v = (torch.randn(1, 1, count, 64, generator=generator).half() for count in (tile.block_m, 1024, 1024))
    peaked = k.clone()
    peaked[:, :, 1000] = q[:, :, 0] * 3
    flat, overflowed = (
        compiling(attention, arch, "sage", tile, q, keys, v).launches[-1].issued.total() for keys in (k, peaked)
    )
    print(f"\n{arch}: an overflow takes {overflowed / flat:.2f} times the instructions")
    assert flat < overflowed <= 2.55 * flat


@pytest.mark.parametrize(("kernel", "copier"), [("fa2", "transpose_rows"), ("sage_fp8", "narrow_rows")])
def test_v_is_transposed_with_wide_stores(compiling, kernel, copier):
    x = torch.randn(1, 1, 64, 128, generator=torch.Generator().manual_seed(0)).half()
    launches = compiling(attention, "gfx1201", kernel, ladder("rdna4", kernel, 128)[0], x, x, x).launches
    (issued,) = (launch.issued for launch in launches if launch.name == copier)
    assert issued["buffer_store_b128"]
    assert not issued["buffer_store_b16"] + issued["buffer_store_b8"]


def test_int8_values_are_faster_on_rdna4_even_if_nothing_overlaps_the_products(compiling):
    def tops(kernel, int8_share):
        cost = compiling(loop_cost, "gfx1201", kernel, ladder("rdna4", kernel, 128)[0], 128, torch.bfloat16)
        return radeon_loop("gfx1201", cost, int8_share).tops("gfx1201")[0]

    assert tops("sage_int8", 1) > 1.08 * tops("sage", 0.5)
