"""All that can go wrong in `build-ck --kernels`: real clang and git, on a miniature of Composable Kernel's tree."""

import itertools
import json
import shutil
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from attention_pack.cli import build_ck, main
from attention_pack.kernels.composable import code_objects
from attention_pack.system import gpu
from attention_pack.system.rocm_sdks import find_sdks
from attention_pack.system.shell import current_shell
from attention_pack.tools.doctor.snapshot import Trials
from attention_pack.tools.flash_build import runner
from attention_pack.tools.flash_build.kernels import check, compiler, source
from support.composable_kernel import toolchain
from support.machines import RADEON_LINUX, changed, lay_out

pytestmark = pytest.mark.slow
TYPES = {"Q": "void*", "i": "int", "f": "float"}
# In another order than the real ones, and than the pack's list.
MEMBERS = "".join(f"{TYPES[code]} {name}; " for name, code in sorted(code_objects.MEMBERS.items()))
INSTANCE = f"""
struct Grid {{ int x, y, z; }};
struct Kernel {{
    struct FmhaPipeline {{ static constexpr int kM0 = 128, kN0 = 32, kN1 = 64; }};
    struct Kargs {{ const void* sink_ptr; {MEMBERS} }};
    static constexpr int kBlockSize = 256;
    static constexpr bool kPadSeqLenQ = true, kPadSeqLenK = true;
    static constexpr Grid GridSize(int batches, int heads, int rows, int) {{ return {{rows / 128, heads, batches}}; }}
}};
using fmha_kernel = Kernel;
__attribute__((global)) void from_a_header(int* x) {{ *x = 0; }}
__attribute__((global)) void entry(Kernel::Kargs given) {{ *(float*)given.o_ptr = given.scale_s; }}
"""
GENERATE = """
import pathlib, shutil, sys
import codegen
if "gfx942" in sys.argv:
    raise Exception("Unsupported device target gfx942")
folder = pathlib.Path(sys.argv[sys.argv.index("--output_dir") + 1])
folder.mkdir(exist_ok=True)
for dtype in ("fp16", "bf16"):
    name = f"fmha_fwd_d64_{dtype}_batch_b128x32x32_r8x1x1_qr_vr_pssk_nlogits_nbias_nmask_lse_gfx11.cpp"
    shutil.copy(pathlib.Path(__file__).with_name("instance.cpp"), folder / name)
"""


@pytest.fixture
def tree(tmp_path):
    files = {"generate.py": GENERATE, "codegen.py": "", "instance.cpp": INSTANCE}
    lay_out(tmp_path / "ck" / source.GENERATOR, files)
    return lay_out(tmp_path / "ck", {"include/ck_tile/core/config.hpp": ""})


@pytest.fixture
def command(tmp_path, monkeypatch, capsys, tree):
    """Unless `tried`, it leaves out the trial and HIP's headers, which take longer than all the rest."""
    trial, options, runs = compiler.trial, compiler.OPTIONS, itertools.count()

    def run(*arguments, only="fp16-64", rocm=None, gpus=(), tried=False, checkout=tree):
        sdks = find_sdks({"ROCM_HOME": str(rocm or toolchain()[0])})[:1]
        snapshot = changed(RADEON_LINUX, sdks=tuple(sdks), python={"executable": sys.executable}, shell=current_shell())
        snapshot = changed(snapshot, torch={"version": "2.13.0+rocm10.0.0"})  # whose SDK pip can install
        monkeypatch.setattr(build_ck, "gather", lambda shell: snapshot)
        monkeypatch.setattr(build_ck, "find_gpus", lambda runner: Trials(gpus=gpus))
        monkeypatch.setattr(compiler, "trial", trial if tried else lambda *_: [])
        monkeypatch.setattr(compiler, "OPTIONS", options if tried else (*options, "-nogpuinc"))
        places = [
            "--folder",
            str(tmp_path / "out" / str(next(runs))),
            *(["--source", str(checkout)] if checkout else []),
        ]
        code = main(["build-ck", "--kernels", "--json", "--arch", "gfx1100", "--only", only, *places, *arguments])
        output, errors = capsys.readouterr()
        return code, json.loads(output) if output else errors

    return run


def rewrite(tree, old, new):
    assert old in INSTANCE
    (tree / source.GENERATOR / "instance.cpp").write_text(INSTANCE.replace(old, new), encoding="ascii")


def stored():
    return code_objects.store().entries()["gfx1100"].kernels


def test_the_pinned_revision_is_fetched_and_the_launch_is_the_compilers(command, tree, monkeypatch):
    git = ["git", "-C", tree, "-c", "user.name=test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"]
    for arguments in (["init", "-q"], ["add", "."], ["commit", "-qm", "source"]):
        subprocess.run([*git, *arguments], check=True)
    revision = subprocess.check_output([*git, "rev-parse", "HEAD"], text=True).strip()
    monkeypatch.setattr(source, "UPSTREAM", tree.as_uri())
    monkeypatch.setattr(source, "PINNED_REVISION", revision)
    code, result = command(checkout=None, tried=True)
    (kernel,) = stored()
    assert (code, kernel.origin) == (0, f"revision {revision[:8]}")
    assert "entry" in kernel.name
    assert kernel.image == Path(*result["kernels"]).read_bytes()
    assert (kernel.grid, kernel.threads, kernel.block_m) == (["tiles", "heads", "batches"], 256, 128)
    assert [kernel.offsets[name] for name in ("batch_stride_k", "hdim_v", "k_ptr")] == [8, 32, 40]


def test_other_variants_stay_when_some_are_built_again(command):
    for only in ("fp16-64", "bf16-64", "FP16-64"):
        assert command(only=only)[0] == 0
    assert [kernel.variant for kernel in stored()] == ["bf16-64", "fp16-64"]


def test_a_source_that_does_not_fit_or_compile_leaves_the_last_good_kernels(command, tree):
    assert command()[0] == 0
    before = code_objects.store().path.read_bytes()
    for old, new, words in [
        ("int hdim_v;", "int hdim_v; int window;", "does not know what to pass its kernels as window"),
        ("int stride_k;", "long stride_k;", "take stride_k as another type"),
        ("int num_head_q;", "", "no member named 'num_head_q'"),
        ("rows / 128, heads, batches", "rows / 128 * heads, 1, batches", "its grid is not"),
        ("Kargs given", "Kargs given, int more", "one kernel that takes one argument"),
        ("using fmha_kernel", "using kernel", "name no fmha_kernel"),
        ("given.scale_s", "nothing", "Compiling gfx1100-fp16-64-ragged failed"),
    ]:
        rewrite(tree, old, new)
        code, result = command()
        assert (code, words in result["message"], "stay in use" in result["message"]) == (1, True, True), result
    assert "no bf16-128 kernel" in command(only="bf16-128")[1]["message"]
    assert "too old to generate kernels for gfx942" in command("--arch", "gfx942")[1]["message"]
    assert code_objects.store().path.read_bytes() == before


def test_kernels_that_fail_on_the_card_are_not_stored(command, monkeypatch):
    real = check.check_results
    monkeypatch.setattr(check, "check_results", lambda kernels, device: real(kernels, "cpu"))
    code, result = command(gpus=(gpu.named("gfx1100"),))
    assert (code, "These kernels fail on the card" in result["message"]) == (1, True)
    assert not code_objects.store().entries()


def test_an_interrupt_ends_the_compilers_and_leaves_the_last_good_kernels(command, tree, monkeypatch):
    command()
    before, started = stored(), []

    def interrupt(seconds):
        started.extend(psutil.Process().children())
        raise KeyboardInterrupt

    monkeypatch.setattr(runner, "time", type("Clock", (), {"sleep": interrupt}))
    assert command("--jobs", "2", only="fp16-64,bf16-64")[0] == 130
    compilers = [process for process in started if process.is_running() and "clang" in process.name()]
    assert (len(started) >= 2, compilers, stored()) == (True, [], before)


def test_a_missing_compiler_or_header_is_named_with_its_command(command, tmp_path):
    sdk = tmp_path / "rocm"
    shutil.copytree(toolchain()[0] / "include", sdk / "include")

    def finding():
        code, result = command(rocm=sdk, tried=True)
        (found,) = result["findings"]
        assert (code, bool(found["commands"]), (tmp_path / "out").exists()) == (1, True, False)
        return found["id"], found["evidence"]

    assert finding() == ("build-no-clang", f"only {sdk}")
    (sdk / "lib").symlink_to(toolchain()[0] / "lib")
    (sdk / "include/hip/hip_fp16.h").unlink()
    assert "hip_fp16.h' file not found" in finding()[1]
    (sdk / "lib").unlink()
    (sdk / "bin").mkdir()
    (sdk / "bin/clang").write_text(
        f'#!/bin/sh\nexec "{toolchain()[0]}/lib/llvm/bin/clang" -nostdinc++ -nogpulib "$@"\n'
    )
    (sdk / "bin/clang").chmod(0o755)
    assert finding()[0] == "build-no-cpp-headers"


def test_a_dry_run_writes_nothing(command, tmp_path):
    code, result = command("--dry-run", checkout=None)
    assert (code, (tmp_path / "out").exists()) == (0, False)
    assert any(source.PINNED_REVISION in words for words in result["commands"])


def test_bad_arguments_exit_2_with_the_cause(command, tmp_path):
    cases = {
        "not a checkout of Composable Kernel": ["--source", str(tmp_path)],
        "not 'fp8-64'": ["--only", "fp8-64"],
        "leave out --backend triton": ["--backend", "triton"],
        "does not support gfx1030": ["--arch", "gfx1030"],
    }
    for cause, arguments in cases.items():
        code, errors = command(*arguments)
        assert (code, cause in errors) == (2, True)
