"""Small changes to the kernel can make a compiler slow it down, in silence, on a GPU that CI does not have."""

import itertools
import re

import pytest

from attention_pack.kernels.hopper import CONSUMER_COUNT
from support.ceilings import geforce_loop
from support.listings import listing


@pytest.mark.parametrize(
    ("kernel", "shape"),
    [("fa2", "flux"), ("fa2", "flux:keybias"), ("fa2", "flux:pairbias"), ("fa2", "wan-480p"), ("sage", "wan-480p")],
)
def test_hopper_does_not_wait_for_each_product_in_turn(compiling, kernel, shape):
    sass = compiling(listing, "sm90", kernel, shape, "sass")
    assert 0 < 2 * sass.count("WARPGROUP.DEPBAR") < sass.count("GMMA")


@pytest.mark.parametrize("arch", ["sm90", "sm89"])
def test_the_scales_of_128_queries_do_not_pass_through_shared_memory(compiling, arch):
    ttgir = compiling(listing, arch, "sage", "wan-480p", "ttgir", fp16_sums=False)
    assert "tensor<128xf32" in ttgir
    assert not re.search(r"convert_layout \S+ : tensor<128xf32, #blocked", ttgir)


@pytest.mark.parametrize(
    ("kernel", "shape"), [("fa2", "flux"), ("fa2", "flux:keybias"), ("fa2", "sdxl"), ("sage", "wan-480p:pad10")]
)
def test_the_consumers_run_their_products_back_to_back_and_in_registers(compiling, kernel, shape):
    sass = compiling(listing, "sm90", kernel, shape, "sass", teams=True)
    assert sass.count("WARPGROUP.DEPBAR") == 2 * CONSUMER_COUNT
    assert sass.count("STL") < 40  # A few addresses are put aside for each job. A tile's scores would be hundreds.
    # One place multiplies by V, in eight steps. With two, CUDA 12.8's ptxas gave wrong results.
    assert sass.count("tnspB") == 8 * CONSUMER_COUNT


@pytest.mark.parametrize(("kernel", "shape"), [("fa2", "flux"), ("fa2", "flux:keybias"), ("sage", "wan-480p:pad10")])
def test_a_consumer_meets_before_it_frees_a_slot_and_not_while_its_warps_are_apart(compiling, kernel, shape):
    """Triton places these barriers. One too few is a race, and one too many a deadlock."""
    ptx = compiling(listing, "sm90", kernel, shape, "ptx", teams=True)
    events = re.findall(r"^\s*(?:@\S+ )?(wgmma\.wait_group|bar(?:rier)?\.sync|mbarrier\.arrive\.shared)", ptx, re.M)
    assert events.count("wgmma.wait_group") == 2 * CONSUMER_COUNT
    assert ("wgmma.wait_group", "mbarrier.arrive.shared") not in itertools.pairwise(events)

    sass = compiling(listing, "sm90", kernel, shape, "sass", teams=True)
    branches = re.finditer(r"VOTE\.ANY (P\d), .*?@!\1 BRA 0x(\w+) ;(.*?)/\*0*\2\*/", sass, re.S)
    skipped = [found[3] for found in branches if "SHFL" in found[3]]
    assert len(skipped) == CONSUMER_COUNT
    assert not any("BAR." in branch for branch in skipped)


@pytest.mark.parametrize(
    ("arch", "kernel", "product", "least_tops"),
    [
        ("sm86", "fa2", "HMMA.16816.F16", 80),
        ("sm89", "sage", "HMMA.16816.F16", 340),
        ("sm89", "sage_fp8", "QMMA.16832.F16", 470),
        ("sm89", "sage_int8", "IMMA.16832.U8.S8", 470),
        ("sm120", "sage_int8", "IMMA.16832.U8.S8", 590),
    ],
)
def test_a_geforce_multiplies_by_v_at_full_rate_and_does_little_else(compiling, arch, kernel, product, least_tops):
    sass = compiling(listing, arch, kernel, "wan-480p", "sass")
    assert product in sass
    assert geforce_loop(sass).tops(arch)[0] >= least_tops
