"""How fast a compiled hot loop can run on a card that is not here. Needs a process that does not interpret Triton.

Each quarter of a multiprocessor, or SIMD of a Radeon, has one matrix unit and issues one instruction a clock.
"""

import re
from collections import deque
from typing import NamedTuple

# At rated clocks, from the makers' dense peaks.
INT8_TOPS = {"sm86": 284, "sm89": 661, "sm120": 838, "gfx1030": 95, "gfx1100": 123, "gfx1201": 389}
CARDS = {
    "sm86": "RTX 3090",
    "sm89": "RTX 4090",
    "sm120": "RTX 5090",
    "gfx1030": "RX 6950 XT",
    "gfx1100": "RX 7900 XTX",
    "gfx1201": "RX 9070 XT",
}
GEFORCE_INT8_OPERATIONS = 512  # a clock and matrix unit. fp16 has half of that, and float32 sums halve either.
_PRODUCT = re.compile(r"([HIQ])MMA\.168(8|16|32)(\.F32)?")
_BRANCH = re.compile(r"(@\S+ )?BRA(\S* \S+,)? ?(?:\.U )?.*0x(\w+)")


class Loop(NamedTuple):
    """One turn of one warp."""

    operations: float
    matrix_clocks: float
    other_instructions: float
    int8_operations_per_clock: float

    def tops(self, arch):
        """If nothing overlaps the products, and if everything does."""
        scale = INT8_TOPS[arch] / self.int8_operations_per_clock * self.operations
        clocks = self.matrix_clocks, self.other_instructions
        return scale / sum(clocks), scale / max(clocks)


def geforce_loop(sass):
    """Of the loops with products, that with the fewest other instructions for each, without its rare branches."""
    code = {int(place, 16): text for place, text in re.findall(r"/\*([0-9a-f]{4,})\*/\s+(.*?)\s*;", sass)}
    turns = [
        _shortest_way(code, int(branch[3], 16), place)
        for place, text in code.items()
        if (branch := _BRANCH.match(text)) and int(branch[3], 16) < place
    ]
    loops = [loop for loop in map(_counted, turns) if loop.operations]
    return min(loops, key=lambda loop: loop.other_instructions / loop.operations)


def _shortest_way(code, start, end):
    came_from, queue = {start: None}, deque([start])
    while queue and end not in came_from:
        place = queue.popleft()
        branch = _BRANCH.match(code[place])
        is_certain = (branch and not branch[1] and not branch[2]) or code[place].startswith(("EXIT", "RET"))
        for following in [place + 16] * (not is_certain) + ([int(branch[3], 16)] if branch else []):
            if following in code and following not in came_from:
                came_from[following] = place
                queue.append(following)
    way, place = [], end if end in came_from else None
    while place is not None:
        way.append(code[place])
        place = came_from[place]
    return way


def _counted(instructions):
    operations = clocks = others = 0
    for text in instructions:
        if product := _PRODUCT.search(text):
            size = 2 * 16 * 8 * int(product[2])
            operations += size
            clocks += size / GEFORCE_INT8_OPERATIONS * (2 if product[1] == "H" else 1) * (2 if product[3] else 1)
        else:
            others += 1
    return Loop(operations, clocks, others, GEFORCE_INT8_OPERATIONS)


def radeon_loop(arch, cost, int8_share):
    """From `radeon.loop_cost`. `int8_share` of the operations are on 8 bits."""
    operations = 2 * cost.multiply_adds
    if arch == "gfx1030":  # Its products take the place of other instructions.
        return Loop(operations, cost.instructions, 0, 256)
    int8_rate = 1024 if arch == "gfx1201" else 256
    fp16_rate = 512 if arch == "gfx1201" else 256
    return Loop(operations, operations * (int8_share / int8_rate + (1 - int8_share) / fp16_rate), cost.other, int8_rate)
