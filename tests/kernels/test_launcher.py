"""The launcher's parts that need no GPU, and the whole of it on a real one. tests/radeon runs it on emulated ones."""

import operator
import os
import re
import subprocess
import sys
import threading

import pytest
import torch

from attention_pack.kernels.launcher import compiler, declarations
from attention_pack.kernels.launcher import device as devices
from attention_pack.kernels.launcher.dialect import TensorDescriptor, tl, triton
from attention_pack.kernels.launcher.launch import on_device
from attention_pack.system import packages
from attention_pack.system.gpu import named
from sandbox.locations import ROOT
from support import small_kernels
from support.small_kernels import OPTIONS, SHAPE, SIZE, ramp

START = 2**40 + 5
PRINT_REQUESTS = """
import runpy, sys
runpy.run_path(sys.argv[1])["load_package"]()
import importlib, pkgutil, torch
sys.modules.update({"triton": None} if sys.argv[2] == "absent" else {})
from attention_pack import kernels
from attention_pack.kernels import forward
from attention_pack.kernels.configs import config, config_file, tile_choice
from attention_pack.kernels.launcher import dialect
from attention_pack.kernels.launcher.request import describe
from attention_pack.kernels.sparse import forward as sparse
from attention_pack.kernels.configs.tile import Tile
from attention_pack.system import packages
from attention_pack.system.gpu import named
for module in pkgutil.walk_packages(kernels.__path__, "attention_pack.kernels."):
    importlib.import_module(module.name)
assert dialect.REAL == (sys.argv[2] == "real")
q = torch.empty(1, 2, 300, 72, dtype=torch.bfloat16, device="meta")
for arch, kernel in [("sm90", "fa2"), ("sm90", "sage_fp8"), ("gfx1030", "fa2"), ("gfx1100", "sage")]:
    gpu = named(arch)
    def launch(function, grid, arguments, constants, options):
        print(grid, arguments[function.tensor_count:], describe(function, arguments, constants, options, gpu))
    tile = tile_choice.ladder(gpu.family, kernel, 72)[0]
    forward.forward(kernel, q, q, q, q.new_empty(1, 1, 1, 300), False, 1.0, tile, gpu, None, launch)
    long = q.new_empty(1, 2, 5000, 64)
    sparse.forward(long, long, long, None, 1.0, sparse.Settings(0.1), Tile(64, 64, 4, 1), gpu, launch=launch)
"""
WITHOUT_A_COMPILER = """
import runpy, sys
runpy.run_path(sys.argv[1])["load_package"]()
import attention_pack, torch, triton
q = torch.randn(1, 2, 300, 64, device="cuda", dtype=torch.float16)
out = attention_pack.attention(q, q, q, backend="fa2_triton", strict=True)
torch.testing.assert_close(out, torch.nn.functional.scaled_dot_product_attention(q, q, q), atol=5e-3, rtol=0)
assert triton.runtime.driver._active is triton.runtime.driver._default is None
"""


def build(kernel, arch, *arguments, **constants):
    return compiler.build(kernel, arguments, constants, OPTIONS, named(arch))


def start_ramp(out, base=None, programs=None):
    grid = (-(-len(out) // SIZE) if programs is None else programs, 1, 1)
    on_device(ramp, grid, (out, base, len(out), START, 0.5), {"SHAPE": SHAPE}, OPTIONS)
    return out


def right_ramp(out):
    return START + small_kernels.BITS_OF_A_HALF + 3 * torch.arange(len(out), device=out.device)


@pytest.mark.slow
@pytest.mark.parametrize("arch", ["gfx1100", "sm90"])
def test_parameters_are_read_from_the_code(arch):
    binary = build(ramp, arch, torch.empty(9, dtype=torch.int64), None, SHAPE=SHAPE)
    assert binary.parameters()[:4] == [(0, 8), (8, 4), (16, 8), (24, 4)]
    assert binary.image.startswith(b"\x7fELF")
    assert devices._layout("ramp", binary.parameters(), "Qiqf").format == "<0xQ0xi4xq0xf"
    for formats in ("Qqqf", "Qiq"):
        with pytest.raises(compiler.CompileError, match="ramp takes parameters of"):
            devices._layout("ramp", binary.parameters(), formats)


@pytest.mark.slow
def test_a_compiler_that_aborts_costs_one_kernel():
    out = torch.empty(9, dtype=torch.int64)
    with pytest.raises(compiler.CompileError, match="aborts_the_compiler for gfx1100: the compiler crashed"):
        build(small_kernels.aborts_the_compiler, "gfx1100", out)
    with pytest.raises(compiler.CompileError, match=r"does not compile: .*power of 2"):
        build(small_kernels.does_not_compile, "gfx1100", out)
    assert build(ramp, "gfx1100", out, None, SHAPE=SHAPE).name == "ramp"


@pytest.mark.slow
def test_variables_meant_for_other_kernels_change_nothing(monkeypatch):
    out = torch.empty(9, dtype=torch.int64)
    plain = build(ramp, "gfx1201", out, None, SHAPE=SHAPE)
    compiler._process.cache_clear()
    for name, value in {"TRITON_OVERRIDE_ARCH": "gfx1200", "TRITON_DEBUG": "1", "CC": "nowhere"}.items():
        monkeypatch.setenv(name, value)
    assert build(ramp, "gfx1201", out, None, SHAPE=SHAPE).hash == plain.hash


@pytest.mark.slow
def test_an_idle_compiler_ends_and_comes_back(monkeypatch):
    monkeypatch.setattr(compiler, "IDLE_SECONDS", 0)
    for _ in range(2):
        assert build(ramp, "gfx1100", torch.empty(9, dtype=torch.int64), None, SHAPE=SHAPE).name == "ramp"
        process = compiler._process(compiler.tritons.installed())
        process._idle.join()
        assert process._worker is None


@pytest.mark.slow
def test_an_idle_compiler_that_was_killed_costs_no_kernel():
    for _ in range(2):
        assert build(ramp, "gfx1100", torch.empty(9, dtype=torch.int64), None, SHAPE=SHAPE).name == "ramp"
        compiler._process(compiler.tritons.installed())._worker.interrupt()


@pytest.mark.slow
def test_rdna1_gets_no_buffer_descriptors_and_the_next_card_does():
    arguments = (torch.empty(9, dtype=torch.float16),) * 2
    if packages.release(triton.__version__) >= (3, 9):
        with pytest.raises(compiler.CompileError, match="cannot compile for RDNA1"):
            build(small_kernels.square, "gfx1012", *arguments)
        return
    listings = [build(small_kernels.square, arch, *arguments).asm["amdgcn"] for arch in ("gfx1012", "gfx1100")]
    assert [set(re.findall(r"\b(buffer|global)_(?:load|store)", text)) for text in listings] == [{"global"}, {"buffer"}]


@pytest.mark.slow
@pytest.mark.parametrize("driver", [12080, 13000])
def test_an_rtx_50_gets_code_that_its_driver_loads(driver, tmp_path, monkeypatch):
    newest = 12  # Triton for Windows has no other assembler.
    if sys.platform == "linux":
        newest += packages.release(triton.__version__) >= (3, 7)
        source = f"int cuDriverGetVersion(int *version) {{ *version = {driver}; return 0; }}".encode()
        subprocess.run(["cc", "-shared", "-xc", "-", "-o", tmp_path / "libcuda.so.1"], input=source, check=True)
        monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path))
    monkeypatch.setattr(compiler, "_process", compiler._Process)
    image = build(ramp, "sm120", torch.empty(9, dtype=torch.int64), None, SHAPE=SHAPE).image
    assert int(re.search(rb"release (\d+)\.", image)[1]) == min(driver // 1000, newest)


@pytest.mark.slow
def test_gfx1170_gets_its_matrix_instructions_or_a_refusal():
    """Which of the two depends on the release of Triton, and CI runs this on both sides."""
    arguments = (torch.empty(9, dtype=torch.float16),) * 2
    if packages.release(triton.__version__) >= (3, 9):
        assert "v_wmma_f32_16x16x16_f16" in build(small_kernels.square, "gfx1170", *arguments).asm["amdgcn"]
    else:
        with pytest.raises(compiler.CompileError, match="private-triton --release"):
            build(small_kernels.square, "gfx1170", *arguments)


def test_a_card_that_would_abort_the_compiler_is_refused():
    with pytest.raises(compiler.CompileError, match="no dot instructions"):
        build(ramp, "gfx1010", torch.empty(9), None, SHAPE=SHAPE)


@pytest.mark.slow
def test_launches_are_planned_alike_with_no_triton_in_the_process():
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    real, absent = (
        subprocess.check_output([sys.executable, "-c", PRINT_REQUESTS, ROOT / "__main__.py", which], env=environment)
        for which in ("real", "absent")
    )
    assert real == absent
    assert (real.count(b"'.kernels.dense.attention'"), real.count(b"'.kernels.hopper.forward'")) == (3, 1)
    assert b"'.kernels.sparse.attention'" in real


@pytest.mark.parametrize("name", ["add", "sub", "mul", "truediv", "floordiv", "lt", "ge", "eq", "ne"])
def test_a_declared_constant_computes_as_tritons_does(name):
    operation = getattr(operator, name)
    for left, right in [(7, 2), (2, 7), (3, 3)]:
        ours, theirs = (
            [operation(wrap(left), right), operation(left, wrap(right)), operation(wrap(left), wrap(right))]
            for wrap in (declarations.language.constexpr, tl.constexpr)
        )
        assert [getattr(each, "value", each) for each in ours] == [each.value for each in theirs]


def test_kernel_modules_take_triton_from_the_dialect():
    importing = [
        path.name
        for path in (ROOT / "kernels").rglob("*.py")
        if re.search(r"^(import|from) triton\b", path.read_text("utf-8"), re.MULTILINE)
    ]
    assert importing == []


@pytest.mark.gpu
def test_no_c_compiler_is_needed_and_tritons_driver_is_left_alone(tmp_path):
    environment = {**os.environ, "PATH": "", "CC": "nowhere", "TRITON_CACHE_DIR": str(tmp_path)}
    subprocess.run([sys.executable, "-c", WITHOUT_A_COMPILER, ROOT / "__main__.py"], env=environment, check=True)
    assert {path.suffix for path in tmp_path.rglob("*")} & {".so", ".pyd", ".cubin", ".hsaco"} <= {".cubin", ".hsaco"}


@pytest.mark.gpu
def test_a_launch_waits_for_torchs_stream(device):
    out, base = (torch.zeros(1000, dtype=torch.int64, device=device) for _ in range(2))
    start_ramp(out, base)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10**8)
        start_ramp(out, base.fill_(7))
    torch.cuda.synchronize()
    assert torch.equal(out, right_ramp(out) + 7)


@pytest.mark.gpu
def test_a_graph_captures_even_a_kernels_first_launch(device):
    out, base = torch.zeros(1000, dtype=torch.int64, device=device), torch.ones(1000, dtype=torch.int16, device=device)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        start_ramp(out, base)
    assert not out.any()
    start_ramp(torch.empty_like(out), torch.zeros_like(base))
    graph.replay()
    assert torch.equal(out, right_ramp(out) + 1)


@pytest.mark.gpu
def test_threads_that_never_called_cuda_launch_side_by_side(device):
    outs = torch.zeros(4, 500, 128, dtype=torch.int64, device=device)
    threads = [threading.Thread(target=lambda rows=rows: list(map(start_ramp, rows))) for rows in map(list, outs)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert torch.equal(outs, right_ramp(outs[0, 0]).expand_as(outs))


@pytest.mark.gpu
def test_launches_that_must_not_happen(device):
    out = torch.zeros(100, dtype=torch.int64, device=device)
    assert not start_ramp(out, programs=0).any()
    start_ramp(torch.empty_like(out), out)
    with pytest.raises(ValueError, match="got a tensor on cpu"):
        start_ramp(out, out.cpu())
    assert torch.equal(start_ramp(out), right_ramp(out))


@pytest.mark.gpu
def test_a_descriptor_follows_its_tensor(device):
    card = devices.on_index(device.index)
    if card.gpu.family not in ("hopper", "blackwell", "rtx50"):
        pytest.skip("needs a GPU with tensor maps")
    for rows in (5, 3000, 5):
        source = torch.randn(rows, 40, device=device, dtype=torch.bfloat16)
        out = source.new_full((SIZE, SIZE), torch.nan)
        described = TensorDescriptor(source, source.shape, source.stride(), [SIZE, SIZE])
        on_device(small_kernels.copy_block, (1, 1, 1), (described, out, rows - 5), {"SIZE": SIZE}, OPTIONS)
        assert torch.equal(out, torch.nn.functional.pad(source[-5:], (0, SIZE - 40, 0, SIZE - 5)))
