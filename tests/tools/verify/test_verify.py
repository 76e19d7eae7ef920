import dataclasses
import itertools

import pytest
import torch

from attention_pack.kernels.configs import config, config_file, tile_choice
from attention_pack.kernels.configs.tile import Tile
from attention_pack.kernels.forward import forward
from attention_pack.kernels.launcher.launch import on_device
from attention_pack.system.child import Worker
from attention_pack.system.gpu import FAMILIES, detect, named
from attention_pack.tools.verify import compiling as verify
from attention_pack.tools.verify.cases import DTYPES, MASKS, Case, plan_cases
from attention_pack.tools.verify.resources import _product_faults

SMALL = Case("fa2", 16, 4096, Tile(16, 16, 1, 1), first_choice=True)


@pytest.fixture(scope="module")
def worker():
    with Worker(verify.CHILD_ENVIRONMENT) as child:
        yield child


@pytest.mark.parametrize("family", FAMILIES)
def test_the_plan_leaves_out_no_shipped_tile(family):
    shipped = config_file.load(family)
    rungs = {
        (kernel, row.max_head_size, tile)
        for kernel, rows in shipped.kernels.items()
        for row in rows
        for tile in row.tiles
    }
    for arch in verify.TARGETS[family]:
        gpu = named(arch)
        assert gpu.family == family
        full, quick = plan_cases(gpu, shipped), plan_cases(gpu, shipped, quick=True)
        sparse = {rung for rung in rungs if rung[0] == config.SPARSE}  # Its masks reach only the kernels that prepare.
        planned = {((case.kernel, case.head_size, case.tile), case.dtype, case.mask) for case in full}
        wide = {rung for rung in rungs if rung[1] > 256}
        assert planned >= set(itertools.product(rungs - sparse - wide, DTYPES, MASKS))
        assert planned >= set(itertools.product(wide, DTYPES, ["none"]))
        assert planned >= {(rung, *variant) for rung in sparse for variant in (("bf16", "none"), ("fp16", "padding"))}
        assert {(case.kernel, case.head_size, case.tile) for case in quick} >= rungs - sparse
        assert any(case.kernel == config.SPARSE for case in quick) == bool(sparse)
        assert {case.mask for case in quick} == set(MASKS)
        assert {case.dtype for case in quick} == set(DTYPES)


def test_every_kernel_of_the_call_is_reported(worker):
    case = dataclasses.replace(SMALL, kernel="sage", dtype="bf16", mask="padding")
    outcome = verify.check_case(worker, named("gfx1030"), case)
    names = [kernel.name for kernel in outcome.kernels]
    assert {"list_key_tiles", "quantize_rows", "narrow_rows"} < set(names)
    assert names[-1] == "attend"
    assert outcome.kernels[-1].matrix_instructions == ["v_dot2c_f32_f16", "v_dot4c_i32_i8"]
    assert outcome.faults == []


def test_nvidia_resources_are_read(worker):
    (kernel,) = verify.check_case(worker, named("sm89"), SMALL).kernels
    assert kernel.matrix_instructions == ["mma.f16"]
    assert 16 < kernel.registers <= 255
    assert kernel.spills == 0
    assert 2 <= kernel.occupancy <= 12


def test_too_much_shared_memory_is_a_fault(worker):
    case = Case("fa2", 256, 4096, Tile(256, 16, 16, 1), first_choice=False, dtype="bf16")
    (fault,) = verify.check_case(worker, named("gfx1201"), case).faults
    assert fault == "attend needs 128 KiB of shared memory, and the limit is 64"


@pytest.mark.parametrize("kernel", ["fa2", "sage"])
def test_the_unknown_config_fits_the_least_that_nvidia_gives(worker, kernel):
    least = dataclasses.replace(named("sm86"), shared_memory=48 * 1024)
    case = Case(kernel, 256, 4096, tile_choice.ladder("unknown", kernel, 256)[0], True, mask="additive")
    outcome = verify.check_case(worker, least, case)
    assert outcome.faults == []
    assert outcome.kernels[-1].shared_memory <= least.shared_memory


@pytest.mark.parametrize("arch", ["sm89", "sm120"])
def test_a_geforces_first_tile_for_the_largest_head_has_room_for_a_mask(worker, arch):
    gpu = named(arch)
    case = Case("fa2", 256, 4096, tile_choice.ladder(gpu.family, "fa2", 256)[0], True, mask="additive")
    assert verify.check_case(worker, gpu, case).faults == []


def test_every_kernel_of_a_masked_sparse_call_fits_a_geforce(worker):
    case = Case("sparse", 128, 4096, tile_choice.ladder("ada", "sparse", 128)[0], True, mask="padding")
    outcome = verify.check_case(worker, named("sm89"), case)
    assert {"find_directions", "try_odd_keys", "attend_sparse"} < {kernel.name for kernel in outcome.kernels}
    assert outcome.faults == []


def test_spills_are_a_fault_only_in_a_first_choice(worker):
    case = Case("fa2", 128, 4096, Tile(32, 16, 1, 1), first_choice=True, dtype="bf16")
    outcome = verify.check_case(worker, named("gfx1100"), case)
    assert outcome.faults == [f"attend spills {outcome.kernels[-1].spills} registers"]
    assert verify.check_case(worker, named("gfx1100"), dataclasses.replace(case, first_choice=False)).faults == []


def test_a_failing_compiler_costs_one_case(worker):
    (fault,) = verify.check_case(worker, named("gfx1999"), SMALL).faults
    assert fault.startswith(("does not compile", "the compiler crashed"))
    assert verify.check_case(worker, named("gfx1100"), SMALL).faults == []


@pytest.mark.parametrize(
    ("arch", "operand", "layout", "instruction", "fault"),
    [
        ("gfx1030", "f16", "blocked2", "v_dot2c_f32_f16", None),
        ("gfx1030", "bf16", "blocked2", "v_dot2c_f32_f16", "multiplies bf16 without packed dot instructions"),
        ("gfx1100", "i8", "mma", "v_wmma_f32_16x16x16_f16", "multiplies i8 without WMMA instructions"),
        ("gfx1201", "f16", "blocked", "v_wmma_f32_16x16x16_f16", "multiplies f16 without WMMA instructions"),
    ],
)
def test_a_product_on_plain_instructions_is_a_fault(arch, operand, layout, instruction, fault):
    side = f"tensor<16x16x{operand}, #ttg.dot_op<{{opIdx = 0, parent = #{layout}}}>>"
    ttgir = f"%4 = tt.dot %1, %2, %3 : {side} * {side} -> tensor<16x16xf32, #{layout}> loc(#loc1)"
    assert _product_faults(ttgir, {instruction}, named(arch)) == [fault] * bool(fault)


@pytest.mark.gpu
def test_the_check_compiles_the_very_kernels_that_a_launch_runs(device, worker):
    gpu = detect(device)
    case = Case("fa2", 64, 4096, tile_choice.ladder(gpu.family, "fa2", 64)[0], first_choice=True, mask="padding")
    tokens = torch.randn(2, 300, 3, 64, device=device, dtype=torch.float16).transpose(1, 2)
    mask = torch.ones(2, 1, 1, 300, dtype=torch.bool, device=device)
    started = []
    forward(
        "fa2",
        tokens,
        tokens,
        tokens,
        mask,
        False,
        0.1,
        case.tile,
        gpu,
        None,
        lambda *call: started.append(on_device(*call)),
    )

    checked = verify.check_case(worker, gpu, case).kernels
    assert [kernel.digest for kernel in checked] == [function.binary.hash for function in started]
