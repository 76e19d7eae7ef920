"""The choice among generated files, named as the generator of the pinned revision's time names them."""

from pathlib import Path

import pytest

from attention_pack.tools.flash_build.kernels.instances import choose

PLAIN = "nskip_nqscale_ntrload_nsink"


def generated(block_m, pipeline, padding, features=PLAIN):
    shape = f"b{block_m}x64x32x128x32x128_r8x1x1_r8x1x1_w16x16x16_w16x16x16_o6"
    options = f"nlogits_nbias_nmask_lse_ndropout_{features}"
    return Path(f"fmha_fwd_d128_bf16_batch_{shape}_{pipeline}_vr_{padding}_{options}_gfx.cpp")


@pytest.mark.parametrize(
    ("wanted", "others"),
    [
        pytest.param(
            [(128, "qr", "pssk")],
            [(64, "qr", "pssk"), (128, "qr_hpad", "psskddv"), (256, "qr", "pssk", "nskip_nqscale_ntrload_sink")],
            id="RDNA",
        ),
        pytest.param(
            [(128, "qr_async", "psskddv"), (128, "qr_async", "psddv")],
            [(64, "qr_async", "psddv"), (128, "qr_async_trload", "npad"), (256, "qr_async_trload_v3", "pssk")],
            id="CDNA",
        ),
    ],
)
def test_the_largest_plain_tile_with_the_least_padding_is_chosen(wanted, others):
    files = [Path("fmha_fwd_api.cpp"), *(generated(*fields) for fields in (*others, *wanted))]
    assert [instance.path for instance in choose(files, ["bf16-128"])] == [generated(*fields) for fields in wanted]
