"""Small changes to the kernel can make a compiler slow it down, in silence, on a GPU that CI does not have."""

import re

import pytest

from support.listings import listing


@pytest.mark.parametrize(
    ("kernel", "shape"),
    [("fa2", "flux"), ("fa2", "flux:keybias"), ("fa2", "flux:pairbias"), ("fa2", "wan-480p"), ("sage", "wan-480p")],
)
def test_hopper_does_not_wait_for_each_product_in_turn(compiling, kernel, shape):
    sass = compiling(listing, "sm90", kernel, shape, "sass")
    assert 0 < 2 * sass.count("WARPGROUP.DEPBAR") < sass.count("GMMA")


@pytest.mark.parametrize("arch", ["sm90", "sm89"])
def test_the_steps_of_128_queries_do_not_pass_through_shared_memory(compiling, arch):
    ttgir = compiling(listing, arch, "sage", "wan-480p", "ttgir")
    assert "tensor<128xf32" in ttgir
    assert not re.search(r"convert_layout \S+ : tensor<128xf32, #blocked", ttgir)
