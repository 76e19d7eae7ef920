"""The emulator itself: products with a known answer, and single instructions against the manuals."""

from collections import Counter

import numpy as np
import pytest
import torch

from support.emulator import machine
from support.emulator.assembly import EmulationError, parse_instruction
from support.emulator.matrix import MULTIPLY_ADDS
from support.emulator.memory import bank_cycles
from support.emulator.wave import LANES, POISON, Wave
from support.plain_matmul import matmul

LEFT_IN_ROW = np.where(LANES % 16 == 0, 0, LANES - 1)
PRODUCTS = [
    ("gfx1030", torch.float16, "v_dot2c_f32_f16"),
    ("gfx1030", torch.int8, "v_dot4c_i32_i8"),
    *((arch, torch.float16, "v_wmma_f32_16x16x16_f16") for arch in ("gfx1100", "gfx1201")),
    *((arch, torch.bfloat16, "v_wmma_f32_16x16x16_bf16") for arch in ("gfx1100", "gfx1201")),
    *((arch, torch.int8, "v_wmma_i32_16x16x16_iu8") for arch in ("gfx1100", "gfx1201")),
    ("gfx1201", torch.float8_e4m3fn, "v_wmma_f32_16x16x16_fp8_fp8"),
]


def whole_numbers(rows, columns, dtype):
    generator = torch.Generator().manual_seed(rows)
    return torch.randint(-8, 9, (rows, columns), generator=generator).to(dtype)


@pytest.mark.parametrize(("arch", "dtype", "opcode"), PRODUCTS)
def test_a_plain_product_is_exact_and_counted(compiling, arch, dtype, opcode):
    a, b = whole_numbers(64, 32, dtype), whole_numbers(32, 64, dtype)
    out, launch = compiling(matmul, arch, a, b)
    assert torch.equal(out.double(), a.double() @ b.double())
    assert launch.issued[opcode] * MULTIPLY_ADDS[opcode[:6]] == 64 * 32 * 64
    assert launch.traffic["global bytes"] >= a.nbytes + b.nbytes + out.nbytes


def test_a_kernel_that_reads_past_its_tensor_is_stopped(compiling):
    with pytest.raises(EmulationError, match="out of bounds in global memory"):
        compiling(matmul, "gfx1100", whole_numbers(63, 32, torch.float16), whole_numbers(32, 64, torch.float16))


def execute(text, v1=0, v2=0):
    wave = Wave(4, {"shared": machine.poisoned("shared", 128, Counter())})
    wave.v[1], wave.v[2] = v1, v2
    with np.errstate(all="ignore"):
        for line in text.split("; "):
            machine.decode(parse_instruction(line), 11)(wave)
    return wave.v[0]


@pytest.mark.parametrize(
    ("text", "v1", "v2", "expected"),
    [
        ("v_perm_b32 v0, v1, v2, 0xd0c0401", 0x11223344, 0x55667788, 0xFF004477),
        ("v_bfe_i32 v0, v1, 4, 4", 0xF0, 0, 0xFFFFFFFF),
        ("v_alignbit_b32 v0, v1, v2, 16", 0x11112222, 0x33334444, 0x22223333),
        ("v_mul_hi_u32 v0, v1, v2", 0xFFFFFFFF, 0xFFFFFFFF, 0xFFFFFFFE),
        ("v_sub_nc_u32_e64 v0, v1, v2 clamp", 1, 2, 0),
        ("v_sub_f32_e64 v0, -|v1|, 1.0", 0xBF800000, 0, 0xC0000000),
        ("v_max_f32_e32 v0, v1, v2", POISON, 0x3F800000, 0x3F800000),
        ("v_exp_f32_e32 v0, v1", 0xC3020000, 0, 0),  # 2^-130 is a denormal
        ("v_cvt_f16_f32_e64 v0.h, v1", 0x47800000, 0, 0x7C000000 | POISON & 0xFFFF),  # 65536 is inf
        ("v_or_b32_sdwa v0, v1, v2 dst_sel:WORD_1 dst_unused:UNUSED_PAD src0_sel:BYTE_1", 0xAB00, 0x100, 0x01AB0000),
        ("v_mov_b32_dpp v0, v1 row_shr:1 row_mask:0xf bank_mask:0xf bound_ctrl:1", LANES, 0, LEFT_IN_ROW),
        ("v_permlanex16_b32 v0, v1, 0x76543210, 0xfedcba98 op_sel:[1,0]", LANES, 0, LANES ^ 16),
        ("s_mov_b32 exec_lo, 1; v_mov_b32_e32 v0, 7", 0, 0, np.where(LANES == 0, 7, POISON)),
        ("s_add_u32 s0, -1, 1; s_addc_u32 s1, 5, 0; v_mov_b32_e32 v0, s1", 0, 0, 6),
        ("ds_load_b32 v0, v1", 4 * LANES, 0, POISON),
    ],
)  # fmt: skip
def test_single_instructions(text, v1, v2, expected):
    assert np.array_equal(execute(text, v1, v2), np.broadcast_to(expected, 32))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("v_cubeid_f32 v0, v1, v2, v3", "unknown instruction"),
        ("image_sample v0, v1, s[0:7], s[8:11]", "unknown instruction"),
        ("v_add_f32_e64 v0, v1, v2 mul:2", "unknown modifier mul"),
        ("v_mov_b32_e32 v0, src_shared_base", "unknown operand"),
        ("ds_load_b32 v0, v1 offset:126", "out of bounds in shared memory"),
    ],
)
def test_what_it_does_not_know_is_an_error(text, message):
    with pytest.raises(EmulationError, match=message):
        execute(text)


@pytest.mark.parametrize(
    ("stride", "size", "cycles"), [(4, 4, 1), (0, 4, 1), (8, 4, 2), (128, 4, 32), (16, 16, 4), (128, 16, 32)]
)
def test_the_model_of_bank_conflicts(stride, size, cycles):
    assert bank_cycles(LANES * stride, np.ones(32, bool), size) == cycles
