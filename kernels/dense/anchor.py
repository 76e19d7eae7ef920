"""Where a fixed anchor comes from, and how it is kept safe by a look at the rows' totals after each stretch of keys.

After a look no total is above a limit that lies far below overflow. So if a row has overflowed by the next one, all
that it held before is too small to count, and only that stretch is owed to it. From then on the program raises its
anchors at every tile.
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
    row_totals,
    tile_peak,
    tile_products,
    tile_step,
)
from ..launcher.dialect import tl, triton
from ..masking.masks import scheduled_tile, tile_biases

# fp16 weights overflow 16 bits above the anchor. Where each probed tile spans more than this, it is not kept fixed.
FP16_CALM_SPREAD = tl.constexpr(24.0)
# A total is left alone up to the first figure, and has overflowed from the second. In fp16, what is then dropped is
# within one rounding. A lower first figure would make a long row's weights subnormal.
FP16_LIMITS = tl.constexpr((32.0, 65504.0))
WIDE_LIMITS = tl.constexpr((1e18, 1e30))
SETTLED_BITS = tl.constexpr(3)  # A total that has grown is brought back to between 2^3 and 2^4.


class Lookout(NamedTuple):
    due: tl.tensor  # the visit before which the next look is taken. After an overflow it stays where it is.
    lost: tl.tensor  # the rows that overflowed
    online: tl.tensor  # whether the anchors rise at every tile


class Debt(NamedTuple):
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
    FORM: tl.constexpr,
) -> tl.tuple:
    """Each row's highest score in a few of `count` tiles, and whether scores spread too far for that to hold."""
    # Scores peak on the queries' own keys and on the first ones. bf16 has range enough to look at fewer,
    # but without a loop here AMD's compiler holds Q twice.
    FP16: tl.constexpr = FORM.value_type.is_fp16()
    OWN: tl.constexpr = (FORM.block_m + FORM.block_n - 1) // FORM.block_n
    FEWEST: tl.constexpr = 2 if biases is None else 4
    PROBES: tl.constexpr = 1 + OWN if FP16 else FEWEST if FORM.scarce_registers else OWN
    spread = tl.full([FORM.block_m], float("inf"), tl.float32)
    # It also spills if it can unroll this loop, or cannot tell that it runs at least once.
    ahead = count if FORM.scarce_registers or FP16 else count - first_query // FORM.block_n  # Others would repeat.
    probes = tl.maximum(tl.minimum(PROBES, ahead), 1)
    for turn in tl.range(0, probes, num_stages=1, disable_licm=True):
        place = first_query // FORM.block_n + turn
        if FP16:
            place = tl.where(turn == 0, 0, place - 1)
        tile = scheduled_tile(schedule, tl.minimum(place, count - 1))
        k = load_keys(keys.k_head, tile, None, FORM)
        raw, origin, factor = tile_products(queries, k, keys.steps, tile, tile_step(keys.steps, tile), FORM)
        added = None if biases is None else tile_biases(biases, tile, FORM.block_n)
        anchor = tl.maximum(anchor, tile_peak(raw, origin, factor, added))
        if FP16:
            spread = tl.minimum(spread, (tl.max(raw, 1) - tl.min(raw, 1)) * factor)
    wild = over_rows((spread > FP16_CALM_SPREAD).to(tl.int32), tl.max, FORM) if FP16 else tl.zeros([], tl.int32)
    return anchor, wild != 0


@triton.jit
def first_look(
    queries: Queries,
    keys: Keys,
    schedule: tl.tensor,
    count: tl.tensor,
    first_query: tl.tensor,
    stretch: tl.tensor,
    biases: tl.tensor,
    ONLINE: tl.constexpr,
    FORM: tl.constexpr,
) -> tl.tuple:
    """Empty sums with their anchor, and the lookout. ONLINE does without a fixed anchor."""
    acc, total, anchor = empty_sums(FORM)
    online = tl.full([], ONLINE, tl.int1)
    if not ONLINE:  # noqa: SIM102 (decided at compile time)
        if count > 0:
            anchor, online = probe(anchor, queries, keys, schedule, count, first_query, biases, FORM)
    return (acc, total, anchor), Lookout(tl.where(online, 0, stretch), tl.zeros([FORM.block_m], tl.int1), online)


@triton.jit
def overflowed(totals: tl.tensor, FORM: tl.constexpr) -> tl.tensor:
    """NaN counts."""
    return (totals < (FP16_LIMITS[1] if FORM.value_type.is_fp16() else WIDE_LIMITS[1])) == 0


@triton.jit
def move_anchor(held: tl.tuple, total: tl.tensor, anchor: tl.tensor, peak: tl.tensor) -> tl.tuple:
    """`held` is all that shrinks with the total."""
    anchor, decay = raise_anchor(anchor, peak)
    shrunk: tl.tuple = ()
    for part in tl.static_range(len(held)):
        shrunk += (held[part] * decay[:, None],)
    return shrunk, total * (decay[:, None] if len(total.shape) == 2 else decay), anchor


@triton.jit
def look(
    held: tl.tuple,
    total: tl.tensor,
    anchor: tl.tensor,
    due: tl.tensor,
    stretch: tl.tensor,
    FORM: tl.constexpr,
) -> tl.tuple:
    """The sums, with large totals shrunk and overflowed rows emptied, and the next lookout."""
    totals = row_totals(total)
    lost = overflowed(totals, FORM)
    grown = totals > (FP16_LIMITS[0] if FORM.value_type.is_fp16() else WIDE_LIMITS[0])
    worst = over_rows(tl.where(lost, 2, grown.to(tl.int32)), tl.max, FORM)
    if worst != 0:
        excess = (totals.to(tl.int32, bitcast=True) >> 23) - (127 + SETTLED_BITS)
        held, total, anchor = empty_rows(held, total, anchor, lost)
        held, total, anchor = move_anchor(held, total, anchor, anchor + excess.to(tl.float32))
    return held, total, anchor, Lookout(tl.where(worst == 2, due, due + stretch), lost, worst == 2)


@triton.jit
def last_look(sums: tl.tuple, lookout: Lookout, stretch: tl.tensor, count: tl.tensor, FORM: tl.constexpr) -> tl.tuple:
    """The sums of `count` visits, and their debt. Sums that cannot be trusted are given up whole."""
    acc, total, anchor = sums
    due, lost, online = lookout
    totals = row_totals(total)
    lost_now = overflowed(totals, FORM) & (online == 0)
    # The anchor's own key weighs 1, unless scores are so large that a fused rounding lost it. V can overflow too.
    witness = totals + not_finite(acc[0])
    sound = ((witness > 0.25) & (witness < WIDE_LIMITS[1])) | (anchor == NO_ANCHOR)
    worst = over_rows(tl.where(lost_now, 1, tl.where(sound, 0, 2)), tl.max, FORM)
    end = tl.where(online, due, 0)
    if worst != 0:
        lost = lost_now | (worst == 2)
        acc, total, anchor = empty_rows(acc, total, anchor, lost)
        count = tl.where(worst == 2, 0, count)
        end = count
    return (acc, total, anchor), Debt(count, tl.where(end > 0, due - stretch, 0), end, lost)
