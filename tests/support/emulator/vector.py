"""Vector arithmetic: one operation on each of a wave's 32 lanes."""

import operator
import re
from dataclasses import replace

import numpy as np

from . import lanes
from .assembly import EXEC, VCC, Operand
from .wave import LANES, from_bits, to_bits

SMALLEST_NORMAL = 2.0**-126
CLAMP_LIMITS = {"f32": (0, 1), "u16": (0, 2**16 - 1), "u32": (0, 2**32 - 1), "i32": (-(2**31), 2**31 - 1)}
SDWA_PARTS = {"DWORD": None, "WORD_0": (0, 16), "WORD_1": (16, 16), **{f"BYTE_{n}": (8 * n, 8) for n in range(4)}}


def flushing(function):
    """The transcendental unit knows no denormals, going in or coming out."""

    def flush(value):
        return np.where(abs(value) < SMALLEST_NORMAL, value * 0, value)

    return lambda a: flush(function(flush(a)))


def extract_field(value, first, length, signed):
    length = length & 31
    field = (value >> (first & 31)) & ((1 << length) - 1)
    return field - (((field << 1) >> length) << length) * signed


def permute_bytes(high, low, selectors):
    source = high << 32 | low
    result = 0
    for place in range(0, 32, 8):
        selector = (selectors >> place) & 0xFF
        picked = (source >> (selector % 8 * 8)) & 0xFF
        sign = ((source >> (selector % 4 * 16 + 15)) & 1) * 0xFF
        result |= np.select([selector < 8, selector < 12, selector == 12], [picked, sign, 0], 0xFF) << place
    return result


def float_class(value, wanted):
    size = abs(value)
    rank = (size > 0).astype(int) + (size >= SMALLEST_NORMAL) + np.isinf(size)  # zero, denormal, normal, infinite
    return (wanted >> np.where(np.isnan(value), 1, np.where(np.signbit(value), 5 - rank, 6 + rank))) & 1 == 1


def truncate(low, high):
    return lambda a: np.clip(np.nan_to_num(np.trunc(a)), low, high)


def unsigned(value):
    return value.view(np.uint64)


def count_lanes_below(mask, addend):
    return sum((mask >> lane & 1) * (lane < LANES) for lane in range(32)) + addend


def multiply_add(a, b, c):
    return a * b + c


COMPARISONS = {name: getattr(operator, name) for name in ("lt", "le", "eq", "ne", "ge", "gt")}
COMPARISONS |= {"lg": lambda a, b: (a < b) | (a > b), "o": lambda a, b: (a == a) & (b == b)}
COMPARISONS |= {f"n{name}": lambda a, b, test=test: np.logical_not(test(a, b)) for name, test in COMPARISONS.items()}
COMPARISONS["u"] = COMPARISONS["no"]

# Operations whose types the opcode spells: the result's, then the sources' if that differs.
REGULAR = {
    "mov": lambda a: a,
    "cvt": lambda a: a,
    "add": operator.add,
    "sub": operator.sub,
    "subrev": lambda a, b: b - a,
    "mul": operator.mul,
    "mul_lo": operator.mul,
    "add3": lambda a, b, c: a + b + c,
    "fma": multiply_add,
    "fmaak": multiply_add,
    "fmamk": multiply_add,
    "fmac": multiply_add,
    "min": np.fmin,
    "max": np.fmax,
    "min3": lambda a, b, c: np.fmin(np.fmin(a, b), c),
    "max3": lambda a, b, c: np.fmax(np.fmax(a, b), c),
    "minmax": lambda a, b, c: np.fmax(np.fmin(a, b), c),
    "maxmin": lambda a, b, c: np.fmin(np.fmax(a, b), c),
    "med3": lambda a, b, c: np.fmax(np.fmin(a, b), np.fmin(np.fmax(a, b), c)),
    "not": operator.invert,
    "bfrev": lambda a: sum((a >> bit & 1) << (31 - bit) for bit in range(32)),
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "or3": lambda a, b, c: a | b | c,
    "xor3": lambda a, b, c: a ^ b ^ c,
    "and_or": lambda a, b, c: a & b | c,
    "xad": lambda a, b, c: (a ^ b) + c,
    "bfi": lambda mask, a, b: mask & a | ~mask & b,
    "lshl_or": lambda a, n, c: a << n % 32 | c,
    "lshl_add": lambda a, n, c: (a << n % 32) + c,
    "add_lshl": lambda a, b, n: (a + b) << n % 32,
    "alignbit": lambda high, low, n: (high << 32 | low) >> n % 32,
    "perm": permute_bytes,
    "exp": flushing(np.exp2),
    "log": flushing(np.log2),
    "sqrt": flushing(np.sqrt),
    "rcp": flushing(np.reciprocal),
    "rcp_iflag": flushing(np.reciprocal),
    "trunc": np.trunc,
    "ceil": np.ceil,
    # Division is a fixed sequence that ends in div_fixup, so that alone has to be right.
    "div_fmas": multiply_add,
    "div_fixup": lambda _, denominator, numerator: numerator / denominator,
}
# The others: "results = sources", and the operation.
IRREGULAR = {
    **{f"lshlrev_b{w}": (f"b{w} = u32 b{w}", lambda n, a, w=w: a << n % w) for w in (16, 32, 64)},
    **{f"lshrrev_b{w}": (f"b{w} = u32 b{w}", lambda n, a, w=w: unsigned(a) >> unsigned(n % w)) for w in (16, 32, 64)},
    **{f"ashrrev_i{w}": (f"i{w} = u32 i{w}", lambda n, a, w=w: a >> n % w) for w in (16, 32, 64)},
    **{f"cndmask_b{w}": (f"b{w} = b{w} b{w} mask", lambda a, b, second: np.where(second, b, a)) for w in (16, 32)},
    **{f"cvt_f32_ubyte{n}": ("f32 = u32", lambda a, n=n: (a >> 8 * n) & 0xFF) for n in range(4)},
    **{f"mad_{s}32_{s}{w}": (f"{s}32 = {s}{w} {s}{w} {s}32", multiply_add) for s in "iu" for w in (16, 24)},
    **{f"mad_{s}16": (f"{s}16 = {s}16 {s}16 {s}16", multiply_add) for s in "iu"},
    **{f"mad_{s}64_{s}32": (f"b64 = {s}32 {s}32 b64", multiply_add) for s in "iu"},
    **{f"bfe_{s}32": (f"{s}32 = {s}32 u32 u32", lambda *abc, s=s: extract_field(*abc, s == "i")) for s in "iu"},
    "mul_hi_u32": ("u32 = u32 u32", lambda a, b: a * b >> 32),
    "mul_hi_i32": ("i32 = i32 i32", lambda a, b: a * b >> 32),
    "mul_hi_u32_u24": ("u32 = u24 u24", lambda a, b: a * b >> 32),
    "mul_hi_i32_i24": ("i32 = i24 i24", lambda a, b: a * b >> 32),
    "add_co_u32": ("u32 mask = u32 u32", lambda a, b: (a + b, (a + b) >> 32 != 0)),
    "sub_co_u32": ("u32 mask = u32 u32", lambda a, b: (a - b, a < b)),
    "add_co_ci_u32": ("u32 mask = u32 u32 mask", lambda a, b, carry: (a + b + carry, (a + b + carry) >> 32 != 0)),
    "sub_co_ci_u32": ("u32 mask = u32 u32 mask", lambda a, b, borrow: (a - b - borrow, a < b + borrow)),
    "subrev_co_ci_u32": ("u32 mask = u32 u32 mask", lambda b, a, borrow: (a - b - borrow, a < b + borrow)),
    "cvt_u32_f32": ("u32 = f32", truncate(0, 2**32 - 1)),
    "cvt_i32_f32": ("i32 = f32", truncate(-(2**31), 2**31 - 1)),
    "ldexp_f32": ("f32 = f32 i32", lambda a, n: a * np.exp2(np.clip(n, -300, 300))),
    "pack_b32_f16": ("b32 = b16 b16", lambda low, high: high << 16 | low),
    **{f"div_scale_{f}": (f"{f} mask = {f} {f} {f}", lambda a, *_: (a, np.zeros(32, bool))) for f in ("f32", "f64")},
    "mbcnt_lo_u32_b32": ("u32 = b32 u32", count_lanes_below),
    "cmp_class_f32": ("mask = f32 u32", float_class),
}


def signature(name):
    """The types of the result and the sources, from an opcode's end."""
    result, source = re.search(r"(?:_([bfiu]\d+))?_([bfiu]\d+)$", name).groups()
    return result or source, source


def look_up(name, operand_count):
    """The types of the results, those of the sources, and the operation."""
    if name in IRREGULAR:
        types, operation = IRREGULAR[name]
        return *(side.split() for side in types.split(" = ")), operation
    if (match := re.fullmatch(r"cmp_(\w+)_([fiu]\d+)", name)) and match[1] in COMPARISONS:
        test = COMPARISONS[match[1]]
        return ["mask"], [match[2]] * 2, (lambda a, b: test(unsigned(a), unsigned(b))) if match[2] == "u64" else test
    if (match := re.fullmatch(r"(\w+?)(_[bfiu]\d\d){1,2}", name)) and match[1] in REGULAR:
        result, source = signature(name)
        is_regular = not (match[1] == "cvt" and source[0] == "f" and result[0] != "f")
        return ([result], [source] * (operand_count - 1), REGULAR[match[1]]) if is_regular else None
    return None


def decode(instruction):
    # "nc" is no carry, "num" is IEEE's minNum, and "s" puts the result in a scalar register.
    name = re.sub(r"^v_(s_)?|_nc(?=_)|_num(?=_)|(?<=mad)_co", "", instruction.opcode)
    operands = instruction.operands
    if name.startswith("fma_mix"):
        return mixed_precision(instruction, name, *operands)
    if name.startswith("pk_"):
        return packed(instruction, name.removeprefix("pk_"), *operands)
    if name.startswith("cmpx_"):
        name, operands = name.replace("cmpx_", "cmp_"), [Operand("s", EXEC), *operands]
    elif name.startswith("fmac_"):
        operands.append(operands[0])
    elif name.startswith("cndmask") and len(operands) == 3:
        operands.append(Operand("s", VCC))
    elif re.match(r"mad_.64", name) and instruction.words[1] == "null":  # Its carry is not wanted.
        del operands[1]
    found = look_up(name, len(operands))
    if found is None or len(found[0]) + len(found[1]) != len(operands):
        return None
    result_kinds, source_kinds, operation = found
    targets, sources = operands[: len(result_kinds)], operands[len(result_kinds) :]
    pad = select_parts(instruction, targets, sources)
    shuffle = lanes.data_parallel_primitive(instruction)
    limits = CLAMP_LIMITS[result_kinds[0]] if instruction.modifiers.pop("clamp", None) is not None else None

    def step(wave):
        values = [wave.read(source, kind) for source, kind in zip(sources, source_kinds, strict=True)]
        written = wave.active
        if shuffle:
            values[0], written = shuffle(values[0], written)
        results = operation(*values) if len(targets) > 1 else (operation(*values),)
        if pad:
            wave.write(replace(targets[0], part=None), "b32", 0, written)
        for target, kind, result in zip(targets, result_kinds, results, strict=True):
            wave.write(target, kind, np.clip(np.nan_to_num(result), *limits) if limits else result, written)

    return step


def select_parts(instruction, targets, sources):
    """Narrow operands to the half or byte that op_sel or SDWA names. True if the rest of the target becomes 0."""
    halves = instruction.take_list("op_sel", [0])
    for index, high in enumerate(halves[:-1]):
        if high:
            sources[index] = replace(sources[index], part=(16, 16))
    if halves[-1]:
        targets[0] = replace(targets[0], part=(16, 16))
    for group, index, modifier in ((sources, 0, "src0_sel"), (sources, 1, "src1_sel"), (targets, 0, "dst_sel")):
        if modifier in instruction.modifiers:
            group[index] = replace(group[index], part=SDWA_PARTS[instruction.modifiers.pop(modifier)])
    return {"UNUSED_PAD": True, "UNUSED_PRESERVE": False}[instruction.modifiers.pop("dst_unused", "UNUSED_PRESERVE")]


def mixed_precision(instruction, name, target, *sources):
    """An FMA whose sources are each a float32, or either half of a register."""
    narrow, high = instruction.take_list("op_sel_hi", [0] * 3), instruction.take_list("op_sel", [0] * 3)
    typed = [
        (replace(source, part=(16 * half, 16)), "f16") if is_narrow else (source, "f32")
        for source, is_narrow, half in zip(sources, narrow, high, strict=True)
    ]
    target = replace(target, part={"fma_mix_f32": None, "fma_mixlo_f16": (0, 16), "fma_mixhi_f16": (16, 16)}[name])
    return lambda wave: wave.write(target, name[-3:], multiply_add(*(wave.read(*source) for source in typed)))


def packed(instruction, name, target, *sources):
    """One 16-bit operation on both halves of a register."""
    found = look_up(name, 1 + len(sources))
    if found is None:
        return None
    (kind,), _, operation = found
    picks = instruction.take_list("op_sel", [0] * len(sources)), instruction.take_list("op_sel_hi", [1] * len(sources))

    def step(wave):
        low, high = (
            to_bits(
                operation(*(from_bits(wave.bits(s, 16) >> 16 * h, kind) for s, h in zip(sources, halves, strict=True))),
                kind,
            )
            for halves in picks
        )
        wave.write(target, "b32", high << 16 | low & 0xFFFF)

    return step
