"""The fixed anchor, which stands in for FlashAttention's running row max.

Softmax may subtract any number from a row's scores, as long as nothing overflows. That number is the row's anchor. A
probe of a few tiles chooses it, and the mainloop keeps it: no row max is taken, and nothing is rescaled.

An overflow check of the row sums, once per interval of tiles, keeps that safe. After a check no row sum is above a
limit that lies far below overflow. So if a row has overflowed by the next one, all that it held before is too small to
count, and only that interval is redone. From then on the program keeps a running max.
"""

from __future__ import annotations

from typing import NamedTuple

from ..common.keys import Keys, load_keys
from ..common.softmax import (
    NO_ANCHOR,
    Queries,
    empty_rows,
    empty_sums,
    not_finite,
    over_rows,
    raise_anchor,
    reduce_row_sum,
    tile_products,
    tile_row_max,
    tile_scale,
)
from ..launcher.dialect import tl, triton
from ..masking.masks import scheduled_tile, tile_biases

# fp16 weights overflow 16 bits above the anchor. Where each probed tile spans more than this, it is not kept fixed.
FP16_CALM_SPREAD = tl.constexpr(24.0)
# A row sum is left alone up to the first figure, and has overflowed from the second. In fp16, what is then dropped is
# within one rounding. A lower first figure would make a long row's weights subnormal.
FP16_LIMITS = tl.constexpr((32.0, 65504.0))
WIDE_LIMITS = tl.constexpr((1e18, 1e30))
SETTLED_BITS = tl.constexpr(3)  # A row sum that has grown is brought back to between 2^3 and 2^4.


class OverflowCheck(NamedTuple):
    due: tl.tensor  # the visit before which the next check is taken. After an overflow it stays where it is.
    lost: tl.tensor  # the rows that overflowed
    online: tl.tensor  # whether the anchor has become a running max


class Redo(NamedTuple):
    """The sums hold the first `done` visits, but for those from `start` to `end` in `rows`."""

    done: tl.tensor
    start: tl.tensor
    end: tl.tensor
    rows: tl.tensor


@triton.jit
def probe(
    anchor: tl.tensor,
    queries: Queries,
    keys: Keys,
    schedule: tl.tensor,
    count: tl.tensor,
    first_query: tl.tensor,
    biases: tl.tensor,
    SPEC: tl.constexpr,
) -> tl.tuple:
    """Each row's highest score in a few of `count` tiles, and whether scores spread too far for that to hold."""
    # Scores peak on the queries' own keys and on the first ones. bf16 has range enough to look at fewer,
    # but without a loop here AMD's compiler holds Q twice.
    FP16: tl.constexpr = SPEC.value_type.is_fp16()
    OWN: tl.constexpr = (SPEC.block_m + SPEC.block_n - 1) // SPEC.block_n
    FEWEST: tl.constexpr = 2 if biases is None else 4
    PROBES: tl.constexpr = 1 + OWN if FP16 else FEWEST if SPEC.scarce_registers else OWN
    spread = tl.full([SPEC.block_m], float("inf"), tl.float32)
    # It also spills if it can unroll this loop, or cannot tell that it runs at least once.
    ahead = count if SPEC.scarce_registers or FP16 else count - first_query // SPEC.block_n  # Others would repeat.
    probes = tl.maximum(tl.minimum(PROBES, ahead), 1)
    for turn in tl.range(0, probes, num_stages=1, disable_licm=True):
        place = first_query // SPEC.block_n + turn
        if FP16:
            place = tl.where(turn == 0, 0, place - 1)
        tile = scheduled_tile(schedule, tl.minimum(place, count - 1))
        k = load_keys(keys.k_head, tile, None, SPEC)
        raw, origin, factor = tile_products(queries, k, keys.scales, tile, tile_scale(keys.scales, tile), SPEC)
        added = None if biases is None else tile_biases(biases, tile, SPEC.block_n)
        anchor = tl.maximum(anchor, tile_row_max(raw, origin, factor, added))
        if FP16:
            spread = tl.minimum(spread, (tl.max(raw, 1) - tl.min(raw, 1)) * factor)
    wild = over_rows((spread > FP16_CALM_SPREAD).to(tl.int32), tl.max, SPEC) if FP16 else tl.zeros([], tl.int32)
    return anchor, wild != 0


@triton.jit
def start_sums(
    queries: Queries,
    keys: Keys,
    schedule: tl.tensor,
    count: tl.tensor,
    first_query: tl.tensor,
    interval: tl.tensor,
    biases: tl.tensor,
    ONLINE: tl.constexpr,
    SPEC: tl.constexpr,
) -> tl.tuple:
    """Empty sums with their anchor, and the first check. ONLINE does without a fixed anchor."""
    acc, row_sum, anchor = empty_sums(SPEC)
    online = tl.full([], ONLINE, tl.int1)
    if not ONLINE:  # noqa: SIM102 (decided at compile time)
        if count > 0:
            anchor, online = probe(anchor, queries, keys, schedule, count, first_query, biases, SPEC)
    return (acc, row_sum, anchor), OverflowCheck(
        tl.where(online, 0, interval), tl.zeros([SPEC.block_m], tl.int1), online
    )


@triton.jit
def overflowed(reduced_sum: tl.tensor, SPEC: tl.constexpr) -> tl.tensor:
    """NaN counts."""
    return (reduced_sum < (FP16_LIMITS[1] if SPEC.value_type.is_fp16() else WIDE_LIMITS[1])) == 0


@triton.jit
def move_anchor(held: tl.tuple, row_sum: tl.tensor, anchor: tl.tensor, row_max: tl.tensor) -> tl.tuple:
    """`held` is all that shrinks with the row sum."""
    anchor, rescale = raise_anchor(anchor, row_max)
    shrunk: tl.tuple = ()
    for part in tl.static_range(len(held)):
        shrunk += (held[part] * rescale[:, None],)
    return shrunk, row_sum * (rescale[:, None] if len(row_sum.shape) == 2 else rescale), anchor


@triton.jit
def check_overflow(
    held: tl.tuple,
    row_sum: tl.tensor,
    anchor: tl.tensor,
    due: tl.tensor,
    interval: tl.tensor,
    SPEC: tl.constexpr,
) -> tl.tuple:
    """The sums, with large row sums shrunk and overflowed rows emptied, and the next check."""
    reduced_sum = reduce_row_sum(row_sum)
    lost = overflowed(reduced_sum, SPEC)
    grown = reduced_sum > (FP16_LIMITS[0] if SPEC.value_type.is_fp16() else WIDE_LIMITS[0])
    worst = over_rows(tl.where(lost, 2, grown.to(tl.int32)), tl.max, SPEC)
    if worst != 0:
        excess = (reduced_sum.to(tl.int32, bitcast=True) >> 23) - (127 + SETTLED_BITS)
        held, row_sum, anchor = empty_rows(held, row_sum, anchor, lost)
        held, row_sum, anchor = move_anchor(held, row_sum, anchor, anchor + excess.to(tl.float32))
    return held, row_sum, anchor, OverflowCheck(tl.where(worst == 2, due, due + interval), lost, worst == 2)


@triton.jit
def final_check(
    sums: tl.tuple, check: OverflowCheck, interval: tl.tensor, count: tl.tensor, SPEC: tl.constexpr
) -> tl.tuple:
    """The sums of `count` visits, and what to redo. Sums that cannot be trusted are given up whole."""
    acc, row_sum, anchor = sums
    due, lost, online = check
    reduced_sum = reduce_row_sum(row_sum)
    lost_now = overflowed(reduced_sum, SPEC) & (online == 0)
    # The anchor's own key weighs 1, unless scores are so large that a fused rounding lost it. V can overflow too.
    witness = reduced_sum + not_finite(acc[0])
    sound = ((witness > 0.25) & (witness < WIDE_LIMITS[1])) | (anchor == NO_ANCHOR)
    worst = over_rows(tl.where(lost_now, 1, tl.where(sound, 0, 2)), tl.max, SPEC)
    end = tl.where(online, due, 0)
    if worst != 0:
        lost = lost_now | (worst == 2)
        acc, row_sum, anchor = empty_rows(acc, row_sum, anchor, lost)
        count = tl.where(worst == 2, 0, count)
        end = count
    return (acc, row_sum, anchor), Redo(count, tl.where(end > 0, due - interval, 0), end, lost)
