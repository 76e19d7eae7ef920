"""Runs a compiled kernel on CPU tensors: each workgroup in turn, and each of its waves from barrier to barrier."""

import ctypes
import functools
import itertools
import re
import struct
from collections import Counter

import numpy as np
import torch

from . import lanes, matrix, memory, scalar, vector
from .assembly import EXEC, FIRST_TTMP, VCC, EmulationError, parse
from .memory import PER_LANE_BUFFER, Memory
from .wave import LANES, POISON, Wave

# They wait, group or hint, and change no value. RDNA4's barrier is a signal and a wait: the wait does the work.
NO_EFFECT = re.compile(
    r"s_(wait\w+|delay_alu|clause|nop|setprio|inst_prefetch|set_inst_prefetch_distance|barrier_signal|code_end)"
    r"|s_sendmsg|s_denorm_mode|v_nop|buffer_gl[01]_inv|global_(inv|wb)"
)
BRANCHES = {
    "s_branch": lambda wave: True,
    "s_cbranch_scc0": lambda wave: not wave.scc,
    "s_cbranch_scc1": lambda wave: wave.scc,
    "s_cbranch_vccz": lambda wave: wave.s[VCC] == 0,
    "s_cbranch_vccnz": lambda wave: wave.s[VCC] != 0,
    "s_cbranch_execz": lambda wave: wave.s[EXEC] == 0,
    "s_cbranch_execnz": lambda wave: wave.s[EXEC] != 0,
}
BARRIERS = ("s_barrier", "s_barrier_wait")
FP16_OVERFLOW_MODE = re.compile(r"s_setreg_imm32_b32 hwreg\(HW_REG_(?:WAVE_)?MODE, 23, 1\), ([01])")
ARGUMENT_FORMATS = {"i32": "<i", "i64": "<q", "fp32": "<f"}
PACKET_ADDRESS, ARGUMENTS_ADDRESS = 0x800, 0x1000
MOST_STEPS = 2_000_000  # of one wave, after which it counts as hung


def decode(instruction, generation):
    """The instruction as a function of a wave. None for one that does nothing, or only steers."""
    opcode = instruction.opcode
    if NO_EFFECT.fullmatch(opcode) or opcode in (*BRANCHES, *BARRIERS, "s_endpgm"):
        return None
    if mode := FP16_OVERFLOW_MODE.fullmatch(instruction.text):
        return lambda wave: setattr(wave, "clamps_fp16", mode[1] == "1")
    step = memory.decode(instruction) or lanes.decode(instruction) or matrix.decode(instruction, generation)
    if step is None and opcode[:2] in ("s_", "v_"):
        step = (scalar if opcode[0] == "s" else vector).decode(instruction)
    if step is None:
        raise EmulationError(f"unknown instruction: {instruction.text}")
    if instruction.modifiers:
        raise EmulationError(f"unknown modifier {', '.join(instruction.modifiers)}: {instruction.text}")
    return step


def together(first, second, first_target):
    """A dual issue: both halves read before either writes."""

    def step(wave):
        before = wave.v[first_target].copy()
        first(wave)
        result, wave.v[first_target] = wave.v[first_target].copy(), before
        second(wave)
        wave.v[first_target] = result

    return step


class Program:
    def __init__(self, text):
        self.listing = parse(text)
        self.steps = []
        for line in self.listing.lines:
            steps = [decode(instruction, self.listing.generation) for instruction in line]
            self.steps.append(steps[0] if len(line) == 1 else together(*steps, line[0].operands[0].index))

    def run_wave(self, wave, issued):
        """A generator that yields at each barrier."""
        place = 0
        for _ in range(MOST_STEPS):
            instruction, step = self.listing.lines[place][0], self.steps[place]
            issued[instruction.opcode] += 1
            place += 1
            if step:
                try:
                    step(wave)
                except EmulationError as error:
                    raise EmulationError(f"{instruction.text}: {error}") from None
            elif instruction.opcode in BRANCHES and BRANCHES[instruction.opcode](wave):
                place = self.listing.labels[instruction.words[0]]
            elif instruction.opcode in BARRIERS:
                yield place
            elif instruction.opcode == "s_endpgm":
                return
        raise EmulationError(f"a wave is still running after {MOST_STEPS} instructions")

    def start_wave(self, memories, group, number):
        """A wave with the registers that the hardware sets, as the kernel's directives ask."""
        settings = self.listing.settings
        scratch = poisoned("scratch", 32 * settings["private_segment_fixed_size"], memories["global"].counts)
        wave = Wave(settings["next_free_vgpr"], {**memories, "scratch": scratch})
        wave.v[0] = 32 * number + LANES
        first = 4 * settings.get("user_sgpr_private_segment_buffer", 0)
        wave.set_scalar(0, PER_LANE_BUFFER, first)
        if settings["user_sgpr_queue_ptr"]:
            raise EmulationError("the kernel asks for the queue")
        if settings["user_sgpr_dispatch_ptr"]:
            wave.set_scalar(first, PACKET_ADDRESS, 2)
            first += 2
        wave.set_scalar(first, ARGUMENTS_ADDRESS, 2)
        if self.listing.generation == 12:
            wave.s[FIRST_TTMP + 7 : FIRST_TTMP + 10] = group[2] << 16 | group[1], number << 25, group[0]
        else:
            wanted = [
                place for axis, place in zip("xyz", group, strict=True) if settings[f"system_sgpr_workgroup_id_{axis}"]
            ]
            wanted += [0] * settings.get("system_sgpr_private_segment_wavefront_offset", 0)
            wave.s[settings["user_sgpr_count"] : settings["user_sgpr_count"] + len(wanted)] = wanted
        return wave


def poisoned(name, size, counts):
    return Memory(name, [(0, np.full(-(-size // 4), POISON, np.uint32).view(np.uint8)[:size])], counts)


def tensor_region(tensor):
    """The tensor's own bytes, from its first element to its last."""
    span = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return region(tensor.data_ptr(), span * tensor.element_size())


def region(address, size):
    return address, np.frombuffer((ctypes.c_uint8 * size).from_address(address), np.uint8)


def argument_fields(kernel, arguments):
    """The bytes of each argument that is not compiled in."""
    return [
        struct.pack("<Q", value.data_ptr()) if kind[0] == "*" else struct.pack(ARGUMENT_FORMATS[kind], value)
        for kind, value in zip(kernel.src.signature.values(), arguments, strict=False)
        if kind != "constexpr"
    ]


def argument_region(listing, fields):
    # A real loader rounds the segment up, and the compiler's wide loads count on that.
    packed = bytearray(listing.settings["kernarg_size"] + 64)
    for field, (offset, size) in zip(fields, listing.arguments, strict=False):  # Triton's own come last.
        assert len(field) == size
        packed[offset : offset + size] = field
    return ARGUMENTS_ADDRESS, np.frombuffer(packed, np.uint8)


def packet_region(grid, threads):
    """The start of HSA's dispatch packet: a header, the workgroup's sizes, and the grid's in threads."""
    packed = struct.pack("<4x3H2x3I", threads, 1, 1, grid[0] * threads, *grid[1:])
    return PACKET_ADDRESS, np.frombuffer(bytearray(packed), np.uint8)


load_program = functools.lru_cache(maxsize=32)(Program)


def run(kernel, grid, arguments, text=None):
    """Run one of Triton's compiled kernels, or `text` in its place. Returns what was issued, and the traffic."""
    program = load_program(text or kernel.asm["amdgcn"])
    regions = [tensor_region(argument) for argument in arguments if isinstance(argument, torch.Tensor)]
    fields = argument_fields(kernel, arguments)
    return dispatch(program, grid, kernel.metadata.num_warps, kernel.metadata.shared, fields, regions)


def dispatch(program, grid, wave_count, shared_bytes, fields, regions):
    """The same, from what a driver is given. The program may touch only `regions`."""
    issued, traffic = Counter(), Counter()
    shared_bytes += program.listing.settings["group_segment_fixed_size"]
    regions = [*regions, argument_region(program.listing, fields)]
    if program.listing.settings["user_sgpr_dispatch_ptr"]:
        regions.append(packet_region(grid, 32 * wave_count))
    global_memory = Memory("global", regions, traffic)
    with np.errstate(all="ignore"):
        for group in itertools.product(*map(range, grid)):
            memories = {"global": global_memory, "shared": poisoned("shared", shared_bytes, traffic)}
            waves = [program.start_wave(memories, group, number) for number in range(wave_count)]
            for barriers in itertools.zip_longest(*(program.run_wave(wave, issued) for wave in waves)):
                if len(set(barriers)) > 1:
                    raise EmulationError("the waves of a workgroup wait at different barriers")
    return issued, traffic
