"""Cuts a call into smaller ones, by batch, then by heads, then by query rows."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from torch import Tensor

from ..call import Call
from .operands import with_causal_mask

FEWEST_ROWS = 16
Slices = tuple[slice, slice, slice]  # batches, query heads, query rows


def run_in_pieces(run: Callable[[Call], Tensor], call: Call, max_pairs: int, takes_masks: bool) -> Tensor:
    if call.pairs <= max_pairs:
        return run(call)
    batches, heads, queries, _ = call.query.shape
    out = call.query.new_empty(batches, queries, heads, call.value.shape[3]).transpose(1, 2)
    # Later rows of a causal call need a mask to say where they are.
    for place in places(call, max_pairs, cut_rows=takes_masks or not call.causal):
        part = piece(call, place)
        out[place] = run(part)
        if call.lse is not None and part.lse is not None:
            call.lse[place] = part.lse
    return out


def places(call: Call, max_pairs: int, cut_rows: bool = True) -> Iterator[Slices]:
    """Slicess that cover the call once. Each holds at most `max_pairs` scores, where a few rows of one head do."""
    batches, heads, queries, _ = call.query.shape
    keys, group = call.key.shape[2], heads // call.key.shape[1]
    planes = max_pairs // (queries * keys)
    batch_step = max(planes // heads, 1)
    head_step = min(planes // group * group, heads) or 1  # whole groups, or one head
    row_step = queries if planes or not cut_rows else max(max_pairs // keys // FEWEST_ROWS, 1) * FEWEST_ROWS
    for batch in range(0, batches, batch_step):
        for head in range(0, heads, head_step):
            for row in range(0, queries, row_step):
                yield slice(batch, batch + batch_step), slice(head, head + head_step), slice(row, row + row_step)


def piece(call: Call, place: Slices) -> Call:
    batches, heads, rows = place
    group = call.query.shape[1] // call.key.shape[1]
    shared = batches, slice(heads.start // group, -(-heads.stop // group))
    mask = call.mask
    if mask is not None:
        mask = mask[tuple(part if size > 1 else slice(None) for part, size in zip(place, mask.shape, strict=False))]
    cut = with_tensors(call, call.query[place], call.key[shared], call.value[shared], mask)
    return with_causal_mask(cut, rows.start) if call.causal and cut.query.shape[2] < call.query.shape[2] else cut


def corner(call: Call, batches: int, heads: int, queries: int, keys: int) -> Call:
    """Views of the leading corner. With grouped heads, `heads` is rounded down to whole groups."""
    group = call.query.shape[1] // call.key.shape[1]
    shared = max(1, heads // group)
    heads = min(heads, shared * group)
    mask = None if call.mask is None else call.mask[:batches, :heads, :queries, :keys]
    key, value = call.key[:batches, :shared, :keys], call.value[:batches, :shared, :keys]
    return with_tensors(call, call.query[:batches, :heads, :queries], key, value, mask)


def with_tensors(call: Call, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> Call:
    """The same kind of call on tensors of another size. It never writes into the first one's log-sum-exp."""
    other = call._replace(query=query, key=key, value=value, mask=mask)
    return other.with_lse() if call.wants_lse else other
