"""Instructions that move values between a wave's lanes."""

import re

import numpy as np

from .wave import LANES

IN_ROW = LANES % 16
ROW_START = LANES - IN_ROW
# The lane of its own row that each lane reads. Below 0 or above 15 there is none.
ROW_PATTERNS = {
    "row_shl": lambda n: IN_ROW + n,
    "row_shr": lambda n: IN_ROW - n,
    "row_ror": lambda n: (IN_ROW - n) % 16,
    "row_xmask": lambda n: IN_ROW ^ n,
    "row_share": lambda n: np.full(32, n),
}


def data_parallel_primitive(instruction):
    """DPP: a function that shuffles an instruction's first source, and tells which lanes get a result; or None."""
    if "quad_perm" in instruction.modifiers:
        place = IN_ROW // 4 * 4 + np.array(instruction.take_list("quad_perm", None))[LANES % 4]
    elif pattern := next((name for name in ROW_PATTERNS if name in instruction.modifiers), None):
        place = ROW_PATTERNS[pattern](instruction.take_number(pattern))
    else:
        return None
    rows, banks = instruction.take_number("row_mask"), instruction.take_number("bank_mask")
    enabled = (rows >> (LANES // 16)) & (banks >> (IN_ROW // 4)) & 1 == 1
    missing_is_zero = bool(instruction.take_number("bound_ctrl"))
    source, exists = ROW_START + place % 16, (place >= 0) & (place < 16)

    def shuffle(values, active):
        found = exists & active[source]
        return np.where(found, values[source], 0), active & enabled & (found | missing_is_zero)

    return shuffle


def gather(wave, target, source, from_lanes, fetch_inactive=False):
    values = wave.bits(source)[from_lanes]
    wave.write(target, "b32", values if fetch_inactive else np.where(wave.active[from_lanes], values, 0))


def decode(instruction):
    match instruction.opcode, instruction.operands:
        case "v_readfirstlane_b32", [target, source]:
            return lambda wave: wave.set_scalar(target.index, int(wave.bits(source)[wave.active.argmax()]))
        case "v_readlane_b32", [target, source, lane]:
            return lambda wave: wave.set_scalar(target.index, int(wave.bits(source)[wave.scalar(lane) % 32]))
        case "v_writelane_b32", [target, source, lane]:
            return lambda wave: wave.write(target, "b32", wave.bits(source), np.equal(LANES, wave.scalar(lane) % 32))
        case "v_permlanex16_b32" | "v_permlane16_b32" as opcode, [target, source, low, high]:
            if instruction.take_list("op_sel", None) != [1, 0]:  # Triton always asks for inactive lanes too.
                return None
            row = ROW_START ^ 16 if "x16" in opcode else ROW_START

            def step(wave):
                selectors = np.where(IN_ROW < 8, wave.scalar(low), wave.scalar(high))
                gather(wave, target, source, row + (selectors >> (IN_ROW % 8 * 4)) % 16, fetch_inactive=True)

            return step
        case "ds_bpermute_b32", [target, address, source]:
            offset = instruction.take_number("offset")
            return lambda wave: gather(wave, target, source, (wave.bits(address) + offset) // 4 % 32)
        case "ds_swizzle_b32", [target, source]:
            swap = re.fullmatch(r"swizzle\(SWAP,(\d+)\)", instruction.modifiers.pop("offset"))
            return swap and (lambda wave: gather(wave, target, source, LANES ^ int(swap[1])))
    return None
