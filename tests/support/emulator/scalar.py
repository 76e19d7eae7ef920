"""Scalar arithmetic, on Python integers. Each operation gives its result, or that and the new condition code."""

import operator
import re

from .assembly import EXEC
from .vector import COMPARISONS, signature
from .wave import from_bits, to_bits

WORD = 0xFFFFFFFF


def nonzero(function):
    """The condition code tells whether the result, cut to its width, is not 0."""
    return lambda width, scc, *sources: (result := function(*sources) & ((1 << width) - 1), result != 0)


def carrying(function):
    return lambda width, scc, *sources: (result := function(scc, *sources), not 0 <= result <= WORD)


def overflowing(function):
    return lambda width, scc, *sources: (result := function(*sources), not -(2**31) <= result < 2**31)


def plain(function):
    return lambda width, scc, *sources: (function(*sources), scc)


def extract_field(value, field, signed):
    length = (field >> 16) & 0x7F
    return from_bits(value >> (field & 63), f"{'i' if signed else 'u'}{length}") if length else 0


LOGIC = {
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "and_not1": lambda a, b: a & ~b,
    "or_not1": lambda a, b: a | ~b,
    "nand": lambda a, b: ~(a & b),
    "nor": lambda a, b: ~(a | b),
    "xnor": lambda a, b: ~(a ^ b),
}
OPERATIONS = {
    **{f"{name}_b{width}": nonzero(function) for name, function in LOGIC.items() for width in (32, 64)},
    **{f"mov_b{width}": plain(lambda a: a) for width in (32, 64)},
    **{f"not_b{width}": nonzero(operator.invert) for width in (32, 64)},
    **{f"cselect_b{width}": lambda width, scc, a, b: (a if scc else b, scc) for width in (32, 64)},
    **{f"lshl_b{width}": nonzero(lambda a, n, width=width: a << n % width) for width in (32, 64)},
    **{f"lshr_b{width}": nonzero(lambda a, n, width=width: a >> n % width) for width in (32, 64)},
    **{f"ashr_i{width}": nonzero(lambda a, n, width=width: a >> n % width) for width in (32, 64)},
    **{f"lshl{n}_add_u32": carrying(lambda scc, a, b, n=n: (a << n) + b) for n in (1, 2, 3, 4)},
    **{f"min_{kind}32": lambda width, scc, a, b: (min(a, b), a < b) for kind in "iu"},
    **{f"max_{kind}32": lambda width, scc, a, b: (max(a, b), a >= b) for kind in "iu"},
    **{f"mul_hi_{kind}32": plain(lambda a, b: a * b >> 32) for kind in "iu"},
    **{f"mul_{kind}": plain(operator.mul) for kind in ("i32", "u64", "f32")},
    **{f"add_{kind}": plain(operator.add) for kind in ("u64", "f32")},
    **{f"sub_{kind}": plain(operator.sub) for kind in ("u64", "f32")},
    **{
        f"bfe_{kind}": nonzero(lambda a, b, kind=kind: extract_field(a, b, kind[0] == "i"))
        for kind in ("u32", "i32", "i64")
    },
    "fmaak_f32": plain(lambda a, b, c: a * b + c),
    "add_i32": overflowing(operator.add),
    "sub_i32": overflowing(operator.sub),
    "add_u32": carrying(lambda scc, a, b: a + b),
    "sub_u32": carrying(lambda scc, a, b: a - b),
    "addc_u32": carrying(lambda scc, a, b: a + b + scc),
    "subb_u32": carrying(lambda scc, a, b: a - b - scc),
    "abs_i32": nonzero(abs),
    "brev_b32": plain(lambda a: int(f"{a:032b}"[::-1], 2)),
    "sext_i32_i16": plain(lambda a: a),
    "sext_i32_i8": plain(lambda a: a),
    "pack_ll_b32_b16": plain(lambda a, b: a | b << 16),
    "pack_lh_b32_b16": plain(lambda a, b: a & 0xFFFF | b & 0xFFFF0000),
    "cvt_f32_u32": plain(float),
    "cvt_f32_i32": plain(float),
    "cvt_u32_f32": plain(lambda a: int(min(max(a, 0), WORD)) if a == a else 0),
}
# Later manuals renamed some.
RENAMED = {"andn2": "and_not1", "orn2": "or_not1", "add_co_ci": "addc", "sub_co_ci": "subb", "_co_": "_", "_nc_": "_"}


def read(wave, operand, kind):
    bits = wave.scalar(operand, int(kind[1:]))
    if kind == "i64":
        return bits - (bits >> 63 << 64)
    return float(from_bits(bits, kind)) if kind[0] == "f" else from_bits(bits, kind)


def decode(instruction):
    name, operands = instruction.opcode.removeprefix("s_"), instruction.operands
    for old, new in RENAMED.items():
        name = name.replace(old, new)

    if match := re.fullmatch(r"(mov|add|mul|cmp)k_(.*)", name):  # The last operand is a 16-bit constant.
        constant = operands[-1]
        value = from_bits(constant.value, "u16" if name.endswith("u32") else "i16")
        operands[-1] = type(constant)("constant", value=value)
        operands = operands[:1] * (match[1] in ("add", "mul")) + operands
        name = "mov_b32" if match[1] == "mov" else f"{match[1]}_{match[2]}"
    if match := re.fullmatch(r"cmp_(\w+)_(\w+)", name):
        return compare(COMPARISONS.get(match[1]), match[2], *operands)
    if match := re.fullmatch(r"bitcmp([01])_b32", name):
        return compare(lambda a, n: (a >> n % 32) & 1 == int(match[1]), "u32", *operands)
    if match := re.fullmatch(r"(\w+)_saveexec_b32", name):
        return save_exec(LOGIC[match[1]], *operands) if match[1] in LOGIC else None
    if match := re.fullmatch(r"bitset([01])_b32", name):
        target, place = operands
        bit = 1 << place.value
        return lambda wave: wave.set_scalar(target.index, wave.scalar(target) & ~bit | bit * int(match[1]))
    if name == "pack_lh_b32_b16":  # It reads a high half.
        return calculate(OPERATIONS[name], "b32", "b32", *operands)
    return calculate(OPERATIONS[name], *signature(name), *operands) if name in OPERATIONS else None


def compare(test, kind, left, right):
    def step(wave):
        wave.scc = bool(test(read(wave, left, kind), read(wave, right, kind)))

    return test and step


def save_exec(function, target, source):
    def step(wave):
        before, mask = wave.s[EXEC], wave.scalar(source)
        wave.set_scalar(EXEC, function(mask, before))
        wave.set_scalar(target.index, before)
        wave.scc = wave.s[EXEC] != 0

    return step


def calculate(operation, result_kind, source_kind, target, *sources):
    def step(wave):
        result, wave.scc = operation(32 * target.count, wave.scc, *(read(wave, item, source_kind) for item in sources))
        wave.set_scalar(target.index, int(to_bits(result, "f32")) if result_kind == "f32" else result, target.count)

    return step
