"""Parses a kernel's assembly text."""

import re
from dataclasses import dataclass

VCC, NULL, EXEC, FIRST_TTMP = 106, 124, 126, 108
NAMED_REGISTERS = {"vcc_lo": VCC, "vcc_hi": VCC + 1, "null": NULL, "exec_lo": EXEC}
MODIFIER = re.compile(r" (\w+):(\[.*?\]|\S+)| (offen|clamp|glc|slc|dlc)\b")
REGISTER = re.compile(r"(v|s|ttmp)(?:(\d+)|\[(\d+):(\d+)\])(?:\.([lh]))?")


class EmulationError(Exception):
    """The code did something that a GPU would not forgive, or that this interpreter does not know."""


@dataclass(frozen=True)
class Operand:
    kind: str  # "v", "s", "constant" or "off"
    index: int = 0  # of the first register
    count: int = 1
    value: float = 0  # of a constant
    part: tuple[int, int] | None = None  # (first bit, bits), where only some of the register is meant
    negate: bool = False
    absolute: bool = False
    sign_extend: bool = False


@dataclass
class Instruction:
    text: str
    opcode: str  # without the suffix that names its encoding
    words: list[str]
    modifiers: dict[str, str]  # Decoders take out those that they obey. Any left over is an error.

    @property
    def operands(self):
        return [parse_operand(word) for word in self.words]

    def take_number(self, name, default=0):
        return int(self.modifiers.pop(name, str(default)), 0)

    def take_list(self, name, default):
        return [int(item) for item in self.modifiers.pop(name)[1:-1].split(",")] if name in self.modifiers else default


@dataclass
class Listing:
    lines: list[list[Instruction]]  # A line holds two instructions where they issue together.
    labels: dict[str, int]
    settings: dict[str, int]  # the .amdhsa_ directives
    arguments: list[tuple[int, int]]  # offset and size
    generation: int  # 10, 11 or 12


def parse(text):
    code = text[: text.index(".amdhsa_kernel")]
    lines, labels = [], {}
    for line in code.splitlines():
        line = line.partition(";")[0].strip()
        if line.endswith(":"):
            labels[line[:-1]] = len(lines)
        elif line and not line.startswith("."):
            lines.append([parse_instruction(half) for half in line.split(" :: ")])
    settings = {name: int(value) for name, value in re.findall(r"\.amdhsa_(\w+) (\d+)$", text, re.MULTILINE)}
    arguments = [(int(offset), int(size)) for offset, size in re.findall(r"\.offset: +(\d+)\s+\.size: +(\d+)", text)]
    return Listing(lines, labels, settings, arguments, int(re.search(r"-gfx(\d\d)", text)[1]))


def parse_instruction(text):
    modifiers = {name or flag: value for name, value, flag in MODIFIER.findall(text)}
    opcode, _, rest = MODIFIER.sub("", text).partition(" ")
    opcode = re.sub(r"(_e32|_e64)?(_dpp|_sdwa)?$", "", opcode).replace("v_dual_", "v_")
    return Instruction(text, opcode, [word.strip() for word in rest.split(", ") if word], modifiers)


def parse_operand(word):
    if match := re.fullmatch(r"-([|vst].*)|neg\((.*)\)", word):
        return Operand(**{**vars(parse_operand(match[1] or match[2])), "negate": True})
    if match := re.fullmatch(r"\|(.*)\|", word):
        return Operand(**{**vars(parse_operand(match[1])), "absolute": True})
    if match := re.fullmatch(r"sext\((.*)\)", word):
        return Operand(**{**vars(parse_operand(match[1])), "sign_extend": True})
    if word == "off":
        return Operand("off")
    if word in NAMED_REGISTERS:
        return Operand("s", NAMED_REGISTERS[word])
    if match := REGISTER.fullmatch(word):
        file, single, first, last, half = match.groups()
        index, count = int(single or first), 1 if single else int(last) - int(first) + 1
        part = {"l": (0, 16), "h": (16, 16), None: None}[half]
        return Operand("v" if file == "v" else "s", index + FIRST_TTMP * (file == "ttmp"), count, part=part)
    if re.fullmatch(r"-?(0x[0-9a-f]+|\d+(\.\d+)?)", word):
        return Operand("constant", value=float(word) if "." in word else int(word, 0))
    raise EmulationError(f"unknown operand {word}")
