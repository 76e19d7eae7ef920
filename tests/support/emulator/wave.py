"""A wave's registers, and reading and writing operands as typed numbers.

A type is a letter and a width, such as "f32", "i24" or "b16". Floats are handled as float64 and integers as int64.
"""

import numpy as np

from .assembly import EXEC, NULL

LANES = np.arange(32)
POISON = 0x7FC17FC1  # NaN as float32, and twice over as fp16 or bf16
FLOATS = {"f16": (np.float16, np.uint16), "f32": (np.float32, np.uint32), "f64": (np.float64, np.uint64)}


def lanes_of(mask):
    return (mask >> LANES) & 1 == 1


def mask_of(lanes):
    return int((lanes.astype(np.int64) << LANES).sum())


def from_bits(bits, kind):
    if kind in FLOATS:
        real, unsigned = FLOATS[kind]
        return np.asarray(bits).astype(unsigned).view(real).astype(np.float64)
    width = int(kind[1:])
    if width == 64:
        return bits
    bits = bits & ((1 << width) - 1)
    return bits - ((bits >> (width - 1)) << width) if kind[0] == "i" else bits


def to_bits(value, kind):
    if kind in FLOATS:
        real, unsigned = FLOATS[kind]
        value = np.asarray(value).astype(real).view(unsigned)
    return np.asarray(value).astype(np.int64)


def constant_bits(operand, width):
    if isinstance(operand.value, float):
        return int(to_bits(operand.value, f"f{width}" if width in (16, 64) else "f32"))
    return operand.value if width == 64 else operand.value & 0xFFFFFFFF


class Wave:
    def __init__(self, vector_registers, memories):
        self.v = np.full((vector_registers, 32), POISON, np.uint32)
        self.s = [POISON] * 128
        self.s[NULL] = 0
        self.scc = False
        self.clamps_fp16 = False  # the MODE register's FP16_OVFL
        self.memories = memories  # "global", "shared" and "scratch"
        self.set_scalar(EXEC, 0xFFFFFFFF)

    def set_scalar(self, index, value, count=1):
        if index == NULL:
            return
        for word in range(count):
            self.s[index + word] = (value >> (32 * word)) & 0xFFFFFFFF
        if index == EXEC:
            self.active = lanes_of(self.s[EXEC])

    def scalar(self, operand, width=32):
        """The bits of a scalar register, a run of them or a constant, as a Python integer."""
        if operand.kind == "constant":
            return constant_bits(operand, width) & ((1 << max(width, 32)) - 1)
        return sum(self.s[operand.index + word] << (32 * word) for word in range(operand.count))

    def bits(self, operand, width=32):
        if operand.kind != "v":
            return np.full(32, self.scalar(operand, width), np.uint64).view(np.int64)
        bits = self.v[operand.index].astype(np.int64)
        return bits | (self.v[operand.index + 1].astype(np.int64) << 32) if width == 64 else bits

    def read(self, operand, kind):
        if kind == "mask":
            return lanes_of(self.scalar(operand))
        width = int(kind[1:])
        bits = self.bits(operand, width)
        if operand.part:
            first, length = operand.part
            bits = from_bits(bits >> first, f"{'i' if operand.sign_extend else 'u'}{length}")
        if operand.absolute:
            bits = bits & ~(np.int64(1) << (width - 1))
        if operand.negate:
            bits = bits ^ (np.int64(1) << (width - 1))
        return from_bits(bits, kind)

    def write(self, operand, kind, value, lanes=None):
        """A result narrower than its register leaves the rest as it was."""
        lanes = self.active if lanes is None else lanes
        if kind == "mask":
            return self.set_scalar(operand.index, mask_of(value & lanes))
        if kind == "f16" and self.clamps_fp16:
            value = np.where(np.isinf(value), value, np.clip(value, -65504, 65504))
        bits, width = to_bits(value, kind), int(kind[1:])
        if operand.kind == "s":
            return self.set_scalar(operand.index, int(bits.flat[0]))
        first, length = operand.part or (0, width)
        if length < 32:
            field = ((1 << length) - 1) << first
            bits = (self.bits(operand) & ~field) | ((bits << first) & field)
        np.copyto(self.v[operand.index], bits, casting="unsafe", where=lanes)
        if width == 64:
            np.copyto(self.v[operand.index + 1], bits >> 32, casting="unsafe", where=lanes)
