"""The gathering, on real folders and processes."""

import os
import sys

import pytest

from attention_pack.system.shell import current_shell
from attention_pack.tools.doctor.gather import gather, radeon_targets
from support.machines import distribution, lay_out, write_program

# How clang's offload bundler lists the code in a library.
BUNDLE = b"__CLANG_OFFLOAD_BUNDLE__\0hipv4-amdgcn-amd-amdhsa--gfx11007hipv4-amdgcn-amd-amdhsa--gfx90a:xnack-"


@pytest.fixture
def folder(tmp_path):
    return lay_out(tmp_path / "Zoë's 模型 files", {"empty": ""})


def test_packages_are_read_without_being_imported(folder, monkeypatch):
    fatal = "raise SystemExit('imported')"
    files = {
        "flash_attn/__init__.py": fatal,
        "flash_attn/flash_attn_interface.py": fatal,
        "flash_attn_2_cuda.py": BUNDLE,
    }
    files |= distribution("Triton_Windows", "3.6.0.post25") | {"stump-1.dist-info/RECORD": ""}
    monkeypatch.syspath_prepend(lay_out(folder, files))
    for name in ("flash_attn", "flash_attn_2_cuda", "sageattention"):
        monkeypatch.delitem(sys.modules, name, raising=False)
    snapshot = gather(current_shell())
    assert snapshot.tritons["triton-windows"] == "3.6.0.post25"
    assert (snapshot.flash.extension, snapshot.flash.archs) == (
        str(folder / "flash_attn_2_cuda.py"),
        ("gfx1100", "gfx90a"),
    )
    assert "flash_attn" not in sys.modules


def test_a_library_with_no_readable_targets(folder):
    assert radeon_targets(folder / "empty") == radeon_targets(folder / "missing") == ()


@pytest.mark.parametrize(("block", "stock"), [(128, True), (32, False)])
def test_a_patched_sageattention_is_told_from_the_stock_one(folder, monkeypatch, block, stock):
    lay_out(
        folder, {"sageattention/__init__.py": "", "sageattention/attn_qk_int8_per_block.py": f"    BLOCK_M = {block}\n"}
    )
    monkeypatch.syspath_prepend(folder)
    monkeypatch.delitem(sys.modules, "sageattention", raising=False)
    assert gather(current_shell()).stock_sage is stock


def test_only_variables_that_matter_are_taken(monkeypatch):
    monkeypatch.setenv("HIP_VISIBLE_DEVICES", "0")
    monkeypatch.setenv("TRITON_REDIS_PASSWORD", "secret")
    environment = gather(current_shell()).environment
    assert environment["HIP_VISIBLE_DEVICES"] == "0"
    assert "secret" not in environment.values()


def test_the_cache_is_tried_and_left_as_it_was(folder, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(folder / "not yet" / "cache"))
    assert gather(current_shell()).cache.writable
    assert os.listdir(folder) == ["empty"]
    monkeypatch.setenv("TRITON_CACHE_DIR", str(folder / "empty" / "cache"))
    assert not gather(current_shell()).cache.writable


def test_the_compiler_that_cc_names_has_to_exist(folder, monkeypatch):
    compiler = write_program(folder / "clang", "")
    monkeypatch.setenv("CC", str(compiler))
    assert gather(current_shell()).compiler == str(compiler)
    monkeypatch.setenv("CC", f"{compiler};")
    assert gather(current_shell()).compiler is None


def test_zluda_and_the_pinned_kitchen_are_found_beside_the_pack(folder, monkeypatch):
    lay_out(folder, {"zluda/zluda.exe": "", "requirements.txt": "torch\r\ncomfy-kitchen==0.2.31\r\n".encode("utf-16")})
    monkeypatch.setattr("attention_pack.tools.doctor.gather.PACKAGE_ROOT", folder / "custom_nodes" / "pack")
    snapshot = gather(current_shell())
    assert (snapshot.zluda_files, snapshot.kitchen_wanted) == (True, "0.2.31")
