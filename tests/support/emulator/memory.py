"""Global, shared and scratch memory, and the instructions that load and store."""

import re
from dataclasses import replace

import numpy as np

from .assembly import EmulationError
from .wave import LANES

PER_LANE_BUFFER = 1 << 119  # a buffer descriptor's ADD_TID_ENABLE, which RDNA2's scratch memory has
BANKS = 32
OLD_NAMES = {
    "read": "load",
    "write": "store",
    r"(?<=load|tore)2st64": "_2addr_stride64",
    r"(?<=load|tore)2": "_2addr",
    "ubyte": "u8",
    "sbyte": "i8",
    "byte": "b8",
    "ushort": "u16",
    "sshort": "i16",
    "short": "b16",
    **{f"dwordx{count}$": f"b{32 * count}" for count in (2, 3, 4, 8, 16)},
    "dword": "b32",
}
OPCODE = re.compile(
    r"(?P<space>s|global|buffer|scratch|ds)_(?P<verb>load|store)(?P<pair>_2addr(?:_stride64)?)?"
    r"(?P<d16>_d16(?:_hi)?)?_(?P<sign>[biu])(?P<bits>\d+)(?P<d16_last>_d16(?:_hi)?)?"
)


class Memory:
    """Runs of bytes at addresses. An access must lie wholly inside one of them."""

    def __init__(self, name, regions, counts):
        self.name, self.regions, self.counts = name, regions, counts

    def locate(self, addresses, size):
        """The bytes, and the index in them of each that is meant."""
        lowest, highest = int(addresses.min()), int(addresses.max())
        for start, data in self.regions:
            if start <= lowest and highest + size <= start + len(data):
                return data, (addresses - start)[:, None] + np.arange(size)
        raise EmulationError(f"out of bounds in {self.name} memory: {size} bytes at {lowest:#x} to {highest:#x}")

    def access(self, addresses, lanes, size, stored=None):
        """Load `size` bytes for each of the lanes, or store them. The other lanes load zeros."""
        loaded = np.zeros((32, size), np.uint8)
        if lanes.any():
            data, index = self.locate(addresses[lanes], size)
            self.counts[f"{self.name} bytes"] += index.size
            if self.name == "shared":
                self.counts["bank cycles"] += bank_cycles(addresses, lanes, size)
            if stored is None:
                loaded[lanes] = data[index]
            else:
                data[index] = stored[lanes]
        return loaded


def bank_cycles(addresses, lanes, size):
    """A model: lanes take turns in groups of 128 bytes, and a bank serves one distinct word a cycle."""
    words = 1 << (max(size, 4) // 4 - 1).bit_length()
    group = LANES * words // BANKS
    distinct = np.unique((group << 32 | addresses // (4 * words))[lanes])
    conflicts = np.zeros((words, BANKS // words), int)
    np.add.at(conflicts, (distinct >> 32, distinct % (BANKS // words)), 1)
    return int(conflicts.max(1).sum())


def decode(instruction):
    opcode = instruction.opcode
    for old, new in OLD_NAMES.items():
        opcode = re.sub(old, new, opcode)
    match = OPCODE.fullmatch(opcode)
    if match is None:
        return None
    for hint in ("glc", "slc", "dlc", "th", "scope"):  # They steer caches, which hold nothing stale here.
        instruction.modifiers.pop(hint, None)
    space, storing, size = match["space"], match["verb"] == "store", int(match["bits"]) // 8
    operands = instruction.operands
    if space == "s":
        return scalar_load(size, instruction.take_number("offset"), *operands)

    # A store names its address first, but for a buffer's.
    values = [operands.pop(1 if storing and space != "buffer" else 0)]
    if match["pair"]:
        unit = size * (64 if "64" in match["pair"] else 1)
        offsets = [instruction.take_number(name) * unit for name in ("offset0", "offset1")]
        values.append(operands.pop() if storing else replace(values[0], index=values[0].index + size // 4))
    else:
        offsets = [instruction.take_number("offset")]
    if half := match["d16"] or match["d16_last"]:
        values[0] = replace(values[0], part=(16 * half.endswith("hi"), 16))
    if space == "buffer" and (instruction.modifiers.pop("offen", None) is None) != (operands[0].kind == "off"):
        return None

    def step(wave):
        places = [ADDRESSING[space](wave, offset, size, *operands) for offset in offsets]
        for value, (memory, addresses, lanes) in zip(values, places, strict=True):
            if storing:
                wave.memories[memory].access(addresses, lanes, size, register_bytes(wave, value, size))
            else:
                set_registers(wave, value, wave.memories[memory].access(addresses, lanes, size), match["sign"])

    return step


def register_bytes(wave, operand, size):
    first = operand.part[0] // 8 if operand.part else 0
    return wave.v[operand.index : operand.index + operand.count].T.copy().view(np.uint8)[:, first : first + size]


def set_registers(wave, operand, loaded, sign):
    size = loaded.shape[1]
    if size < 4:
        wave.write(operand, "b32", loaded.view(f"{'i' if sign == 'i' else 'u'}{size}")[:, 0])
    else:
        np.copyto(wave.v[operand.index : operand.index + size // 4], loaded.view(np.uint32).T, where=wave.active)


def scalar_load(size, offset, target, base, more_offset):
    def step(wave):
        address = wave.scalar(base) + wave.scalar(more_offset, 64) + offset
        data, index = wave.memories["global"].locate(np.array([address % 2**64]), size)
        wave.memories["global"].counts["global bytes"] += size
        wave.set_scalar(target.index, int.from_bytes(data[index].tobytes(), "little"), size // 4)

    return step


def optional(wave, operand, width=32):
    return np.zeros(32, np.int64) if operand.kind == "off" else wave.bits(operand, width)


def shared_address(wave, offset, size, address):
    return "shared", (wave.bits(address) + offset) % 2**32, wave.active


def global_address(wave, offset, size, address, base):
    return "global", wave.bits(address, 32 * address.count) + optional(wave, base, 64) + offset, wave.active


def scratch_address(wave, offset, size, address, base):
    bytes_per_lane = len(wave.memories["scratch"].regions[0][1]) // 32
    own = optional(wave, address) + optional(wave, base) + offset
    return "scratch", np.where(own + size <= bytes_per_lane, LANES * bytes_per_lane + own, -1), wave.active


def buffer_address(wave, offset, size, address, resource, scalar_offset):
    """A lane past the buffer's length loads zeros and stores nothing, which is how Triton masks."""
    descriptor = wave.scalar(resource)
    if descriptor & PER_LANE_BUFFER:
        return scratch_address(wave, offset, size, address, scalar_offset)
    base, length = descriptor % 2**48, (descriptor >> 64) % 2**32
    offsets = (optional(wave, address) + offset) % 2**32 + wave.scalar(scalar_offset)
    return "global", base + offsets, wave.active & (offsets + size <= length)


ADDRESSING = {"ds": shared_address, "global": global_address, "scratch": scratch_address, "buffer": buffer_address}
