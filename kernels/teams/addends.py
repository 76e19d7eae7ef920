"""What a mask adds to each key's score, on its way from the loader to the teams. A hidden key's addend is -inf.

A tile's addends arrive with its K, and need no barriers of their own. Those that a product starts from are used up
before K is. They are stored doubled, as a thread's two rows lie in its registers, so that loads alone fill those.
Others are read after K's slot is released, and so have twice as many slots.
"""

from __future__ import annotations

from ..attention import LOWEST_BIAS
from .dialect import gl, gluon
from .jobs import ROWS, Place


@gluon.jit
def allocate_addends(BLOCK_N: gl.constexpr, STAGES: gl.constexpr, PRESET: gl.constexpr) -> gl.shared_memory_descriptor:
    PLAIN: gl.constexpr = gl.SwizzledSharedLayout(vec=1, per_phase=1, max_phase=1, order=[0])
    return gl.allocate_shared_memory(gl.float32, [STAGES, 2 * BLOCK_N] if PRESET else [2 * STAGES, BLOCK_N], PLAIN)


@gluon.jit
def read_addends(
    mask: gl.tuple,
    place: Place,
    first_key: gl.tensor,
    key_count: gl.tensor,
    unit: gl.tensor,
    BLOCK_N: gl.constexpr,
    SLOT: gl.constexpr,
) -> gl.tensor:
    """A slot's SLOT numbers, from the mask or from none. Biases are multiplied by `unit`."""
    index = gl.arange(0, SLOT, gl.BlockedLayout([1], [32], [gl.num_warps()], [0]))
    keys = first_key + (index if SLOT == BLOCK_N else index // 4 * 2 + index % 2)
    seen = keys < key_count
    addends = 0.0
    if mask[0] is not None:
        entries = gl.load(mask[0] + place.batch * mask[1] + place.head * mask[2] + keys * mask[3], seen, 0)
        if entries.dtype.is_int():
            seen &= entries != 0
        else:
            seen &= entries != float("-inf")
            addends = kept_finite(kept_finite(entries.to(gl.float32)) * unit)
    return gl.where(seen, addends, float("-inf"))


@gluon.jit
def kept_finite(bias: gl.tensor) -> gl.tensor:
    return gl.where(bias < LOWEST_BIAS, LOWEST_BIAS, bias)


@gluon.jit
def added_to(scores: gl.tensor, slot: gl.shared_memory_descriptor) -> gl.tensor:
    """[1, keys]"""
    return slot.load(gl.SliceLayout(0, scores.type.layout))[None, :]


@gluon.jit
def preset_from(scores: gl.tensor, slot: gl.shared_memory_descriptor) -> gl.tensor:
    """A doubled slot, spread over a block like `scores`."""
    KEYS: gl.constexpr = scores.shape[1]
    # Rows are (warp, which of a thread's two, lane), and keys (pair, which of the two).
    by_thread = scores.reshape([4, 2, 8, KEYS // 2, 2]).permute(0, 2, 3, 1, 4).reshape([ROWS // 2, 2 * KEYS])
    spread = gl.broadcast(added_to(by_thread, slot), by_thread)[0]
    spread = spread.reshape([4, 8, KEYS // 2, 2, 2]).permute(0, 3, 1, 2, 4).reshape([ROWS, KEYS])
    return gl.convert_layout(spread, scores.type.layout, assert_trivial=True)
