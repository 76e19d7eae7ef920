import runpy
import sys

import pytest

from sandbox.locations import ROOT
from support.compiling import compiling  # noqa: F401
from support.listings import disassembled, listing


@pytest.mark.parametrize("arch", ["sm89", "sm120"])
def test_a_geforces_kernel_assembles_for_hopper_with_its_own_products(compiling, monkeypatch, arch):  # noqa: F811
    monkeypatch.setenv("AS_GEFORCE", arch)
    monkeypatch.setattr(sys, "meta_path", [*sys.meta_path])
    assembled = runpy.run_path(str(ROOT / "scripts" / "geforce_site" / "sitecustomize.py"))["assembled"]
    sass = disassembled(assembled(compiling(listing, arch, "sage_int8", "wan-480p", "ptx")))
    assert "sm_90" in sass
    assert "IMMA.16832.U8.S8" in sass
