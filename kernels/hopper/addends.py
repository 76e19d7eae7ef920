"""What a mask adds to each key's score, on its way from the loader to the teams. A hidden key's addend is -inf.

A tile's addends arrive with its K, and need no barriers of their own. They may be read after K's slot is released,
and so have twice as many slots.
"""

from __future__ import annotations

from ..masking.masks import kept_finite
from .dialect import gl, gluon
from .jobs import Place
from .softmax import product_layout


@gluon.jit
def allocate_addends(BLOCK_N: gl.constexpr, STAGES: gl.constexpr) -> gl.shared_memory_descriptor:
    PLAIN: gl.constexpr = gl.SwizzledSharedLayout(vec=1, per_phase=1, max_phase=1, order=[0])
    return gl.allocate_shared_memory(gl.float32, [2 * STAGES, BLOCK_N], PLAIN)


@gluon.jit
def read_addends(
    mask: gl.tuple,
    place: Place,
    first_key: gl.tensor,
    key_count: gl.tensor,
    unit: gl.tensor,
    BLOCK_N: gl.constexpr,
) -> gl.tensor:
    """A tile's addends, from the mask or from none. Biases are multiplied by `unit`."""
    keys = first_key + gl.arange(0, BLOCK_N, gl.BlockedLayout([1], [32], [gl.num_warps()], [0]))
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
def load_addends(slot: gl.shared_memory_descriptor) -> gl.tensor:
    """[1, keys], for a team."""
    KEYS: gl.constexpr = slot.shape[0]
    return slot.load(gl.SliceLayout(0, product_layout(KEYS)))[None, :]
