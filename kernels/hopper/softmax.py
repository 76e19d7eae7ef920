"""A consumer's online softmax. Each warp raises its anchors only when some score has left them well behind.

A row's scores lie in four threads. Its sum and its max are kept in those four parts, which takes no shuffles.
"""

from __future__ import annotations

from typing import NamedTuple

from ..common.softmax import NO_ANCHOR, raise_anchor
from .dialect import gl, gluon, hopper
from .jobs import ROWS

SLACK = gl.constexpr(6.0)  # bits that a score may stand above its anchor. fp16's weights end at 16.
EXPONENT_BITS = gl.constexpr(0x7F800000)


class Sums(NamedTuple):
    acc: gl.tensor
    row_sum: gl.tensor  # [rows, 4]
    anchor: gl.tensor


@gluon.constexpr_function
def product_layout(columns: int, depth: int = 16) -> object:
    return gl.NVMMADistributedLayout(version=[3, 0], warps_per_cta=[4, 1], instr_shape=[16, columns, depth])


@gluon.constexpr_function
def share_layout() -> object:
    """A column for each of a row's threads."""
    lanes = [[0, 1], [0, 2], [1, 0], [2, 0], [4, 0]]
    return gl.DistributedLinearLayout([[8, 0]], lanes, [[16, 0], [32, 0]], [], [ROWS.value, 4])


@gluon.jit
def in_threads(block: gl.tensor, REDUCE: gl.constexpr) -> gl.tensor:
    """[rows, 4]: each thread's share of its rows, reduced."""
    shares = REDUCE(REDUCE(block.reshape([ROWS, block.shape[1] // 8, 4, 2]), 1), 2)
    return gl.convert_layout(shares, share_layout(), assert_trivial=True)


@gluon.jit
def laid_out(values: gl.tensor, like: gl.tensor) -> gl.tensor:
    """No number moves: the layouts of a consumer's tensors differ only in name."""
    return gl.convert_layout(values, like.type.layout, assert_trivial=True)


@gluon.jit
def beside(per_row: gl.tensor, block: gl.tensor) -> gl.tensor:
    return gl.convert_layout(per_row, gl.SliceLayout(1, block.type.layout), assert_trivial=True)[:, None]


@gluon.constexpr_function
def with_ballot(assembly: str, consumer: int) -> str:
    return assembly.replace("BALLOT", f"ballot_of_consumer_{consumer}")


@gluon.jit
def declare_ballot(CONSUMER: gl.constexpr) -> None:
    gl.inline_asm_elementwise(with_ballot(".reg .b32 BALLOT;", CONSUMER), "=r", [], gl.int32, False, 1)


@gluon.jit
def any_in_warp(flags: gl.tensor, CONSUMER: gl.constexpr) -> gl.tensor:
    """Of two flags per thread. A branch on this parts the consumer's warps, so no barrier may stand in it."""
    # Gluon makes a scalar only by a reduction over all warps. So the flags pass through a register with a name.
    GATHER: gl.constexpr = with_ballot("or.b32 BALLOT, $2, $3;", CONSUMER)
    VOTE: gl.constexpr = with_ballot(
        "{ .reg .pred p; setp.ne.b32 p, BALLOT, 0; vote.sync.any.pred $0, p, -1; }", CONSUMER
    )
    gl.inline_asm_elementwise(GATHER, "=r,=r,r,r", [flags.to(gl.int32)], gl.int32, False, 2)
    return gl.inline_asm_elementwise(VOTE, "=b", [], gl.int1, False, 1)


@gluon.jit
def empty_sums(BLOCK_N: gl.constexpr, WIDTH: gl.constexpr) -> Sums:
    row_sum = gl.zeros([ROWS, 4], gl.float32, share_layout())
    anchor = gl.full([ROWS], NO_ANCHOR, gl.float32, gl.SliceLayout(1, product_layout(BLOCK_N)))
    return Sums(gl.zeros([ROWS, WIDTH], gl.float32, product_layout(WIDTH)), row_sum, anchor)


@gluon.jit
def below_anchor(sums: Sums, raw: gl.tensor, tops: gl.tensor, factor: gl.tensor, CONSUMER: gl.constexpr) -> gl.tuple:
    """The sums with anchors high enough for the scores raw · factor, and those scores less their anchors."""
    acc, row_sum, anchor = sums
    shift = anchor
    if any_in_warp(tops * beside(factor, tops) >= beside(anchor + SLACK, tops), CONSUMER):
        top = laid_out(gl.max(tops, 1), anchor)
        row_max = top * factor
        anchor, rescale = raise_anchor(anchor, row_max)
        acc *= beside(rescale, acc)
        row_sum *= beside(rescale, row_sum)
        # A peak this large was rounded by more than the slack. A power of two rounds nothing, and such scores lie
        # so far apart that the factor no longer matters.
        coarse = row_max == anchor + SLACK
        power_of_two = (factor.to(gl.int32, bitcast=True) & EXPONENT_BITS).to(gl.float32, bitcast=True)
        factor = gl.where(coarse, power_of_two, factor)
        shift = gl.where(coarse, top * factor, anchor)
    return Sums(acc, row_sum, anchor), gl.fma(raw, factor[:, None], -shift[:, None])


@gluon.jit
def halved(block: gl.tensor) -> gl.tuple:
    left, right = gl.split(block.reshape([ROWS, 2, block.shape[1] // 2]).permute(0, 2, 1))
    return left, right


@gluon.jit
def add_tile(
    sums: Sums,
    raw: gl.tensor,
    tops: gl.tensor,
    factor: gl.tensor,
    v: gl.shared_memory_descriptor,
    CONSUMER: gl.constexpr,
) -> gl.tuple:
    """The scores, in bits, are raw · factor, and `tops` is `in_threads(raw, max)`. The last product is left running."""
    sums, exponents = below_anchor(sums, raw, tops, factor, CONSUMER)
    acc, row_sum, anchor = sums
    WEIGHTS: gl.constexpr = gl.DotOperandLayout(operand_index=0, parent=acc.type.layout, k_width=2)
    KEYS: gl.constexpr = raw.shape[1] // 4
    left, right = halved(exponents)
    quarters = halved(left) + halved(right)
    for quarter in gl.static_range(4):  # One quarter's product runs beside the next one's exp2.
        weights = gl.exp2(quarters[quarter])
        row_sum += in_threads(weights, gl.sum)
        weights = gl.convert_layout(weights.to(v.dtype), WEIGHTS, assert_trivial=True)
        acc = hopper.warpgroup_mma(weights, v.slice(quarter * KEYS, KEYS), acc, is_async=True)
    return acc, row_sum, anchor
