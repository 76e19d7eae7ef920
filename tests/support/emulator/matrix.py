"""WMMA, and RDNA2's packed dot products."""

import re

import numpy as np
import torch

from .assembly import EmulationError

FP8_VALUES = torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn).double().numpy()
UNPACK = {
    "f16": lambda words: words.view(np.float16),
    "bf16": lambda words: (words.view(np.uint16).astype(np.uint32) << 16).view(np.float32),
    "fp8_fp8": lambda words: FP8_VALUES[words.view(np.uint8)],
    "i8": lambda words: words.view(np.int8),
    "u8": lambda words: words.view(np.uint8),
}
MULTIPLY_ADDS = {"v_wmma": 16 * 16 * 16, "v_dot2": 2 * 32, "v_dot4": 4 * 32}  # per instruction, by its opcode's start


def elements(wave, operand, kind):
    """[lanes, the elements that each holds]."""
    return UNPACK[kind](wave.v[operand.index : operand.index + operand.count].T.copy()).astype(np.float64)


def decode(instruction, generation):
    if match := re.fullmatch(r"v_dot(?:2c?_(f32)_(f16)|4c?_(i32)_(i8))", instruction.opcode):
        sum_kind, kind = filter(None, match.groups())
        target, a, b, addend = (*instruction.operands, instruction.operands[0])[:4]

        def step(wave):
            products = (elements(wave, a, kind) * elements(wave, b, kind)).sum(1)
            wave.write(target, sum_kind, products + wave.read(addend, sum_kind))

        return step if a.kind == b.kind == "v" else None
    if match := re.fullmatch(r"v_wmma_(f32|i32)_16x16x16_(f16|bf16|iu8|fp8_fp8)", instruction.opcode):
        kinds = [match[2]] * 2
        if match[2] == "iu8":
            kinds = ["i8" if signed else "u8" for signed in instruction.take_list("neg_lo", [0, 0, 0])[:2]]
        return wmma(generation, match[1], kinds, *instruction.operands)
    return None


def wmma(generation, sum_kind, kinds, target, a, b, addend):
    """D = A·B + C. Lane n of each half of the wave holds row n of A, column n of B and part of column n of D."""

    def operand_matrix(wave, operand, kind):
        first, second = elements(wave, operand, kind).reshape(2, 16, -1)
        if generation == 12:  # The halves share out the 16 terms. Their order is A's and B's alike, so it cancels.
            return np.hstack([first, second])
        if not np.array_equal(first, second, equal_nan=True):
            raise EmulationError("RDNA3 needs the same WMMA operand in both halves of the wave")
        return first

    def step(wave):
        if not wave.active.all():
            raise EmulationError("WMMA needs all lanes active")
        product = operand_matrix(wave, a, kinds[0]) @ operand_matrix(wave, b, kinds[1]).T
        # By register and lane. RDNA3's halves hold alternate rows, and RDNA4's the upper and lower eight.
        spread = product.reshape(8, 32) if generation == 11 else np.hstack([product[:8], product[8:]])
        dtype = np.float32 if sum_kind == "f32" else np.int32
        if addend.kind == "v":
            spread += wave.v[addend.index : addend.index + 8].view(dtype)
        else:
            spread += wave.read(addend, sum_kind)
        wave.v[target.index : target.index + 8] = spread.astype(dtype).view(np.uint32)

    return step
