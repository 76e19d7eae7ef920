"""Which tile to try next: a spread of sizes, the neighbours of whatever has been fastest, then a wider grid."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from ...kernels import WIDE_SPAN, is_wide
from ...kernels.configs.config import SPARSE, fits_sparse
from ...kernels.configs.tile import CHOICES, FAMILIES_WITH_DESCRIPTORS, Tile
from ...system.gpu import Gpu

# BLOCK_M, BLOCK_N and warps. The same for every GPU: what does not fit is found out by the compiler.
SPREAD = ((64, 64, 4), (128, 64, 8), (64, 32, 4), (128, 128, 8), (64, 128, 4), (128, 64, 4), (128, 32, 4), (64, 16, 4))
RIVALS = 2  # Only the neighbours of this many of the fastest tiles are tried,
RIVAL_MARGIN = 1.05  # and only of those this close to the best.
MOST_STAGES = 5
# A warp's share of the scores and the output. Past twice its registers, a tile is hopeless and slow to compile.
MOST_VALUES_PER_WARP = 2 * 256 * 32
# Not sizes: the next value is no likelier than any other, so all are tried.
HINTS: dict[str, dict[str, Sequence[Any]]] = {
    "amd": {"transposed_v": (False, True), "halved_head": (False, True), "waves_per_eu": (0, 2, 3, 4, 6)},
    "nvidia": {"max_registers": CHOICES["max_registers"]},
}


def candidates(
    ladder: Sequence[Tile],
    times: Mapping[Tile, float],
    tried: Collection[Tile],
    gpu: Gpu,
    head_size: int,
    kernel: str = "fa2",
) -> list[Tile]:
    """The untried tiles, most promising first. `times` holds the correct ones so far. Empty once the search is over."""
    first, *others = _settings(ladder, gpu)
    proposals = _resized(first)
    ranked = sorted((tile for tile in times if not tile.teams), key=times.__getitem__)  # Hopper's has one size.
    for tile in ranked[:RIVALS]:
        if times[tile] <= RIVAL_MARGIN * times[ranked[0]]:
            proposals += neighbours(tile, gpu)
    # Sizes that lost with the first settings may win with the best one's, and need not be its neighbours.
    proposals += _resized(ranked[0]) if ranked else []
    proposals += [tile for other in others for tile in _resized(other)]  # Good tiles can be lone peaks.
    worthwhile = (
        tile for tile in proposals if _is_plausible(tile, gpu, head_size) and (kernel != SPARSE or fits_sparse(tile))
    )
    return [tile for tile in dict.fromkeys([*ladder, *worthwhile]) if tile not in tried]


def neighbours(tile: Tile, gpu: Gpu) -> Iterator[Tile]:
    moves: list[dict[str, int]] = [{"stages": 1}, {"block_n": 1}, {"block_m": 1, "warps": 1}, {"block_m": 1}]
    moves += [{"warps": 1}, {"block_n": 1, "stages": -1}]
    if gpu.family in FAMILIES_WITH_DESCRIPTORS:
        moves = [{"descriptors": 1}, *moves, {"lagged": 1}]
    for move in moves:
        for direction in (1, -1):
            places = {name: CHOICES[name].index(getattr(tile, name)) + direction * by for name, by in move.items()}
            if all(0 <= place < len(CHOICES[name]) for name, place in places.items()):
                yield replace(tile, **{name: CHOICES[name][place] for name, place in places.items()})  # type: ignore[arg-type]
    for name, values in HINTS.get(gpu.vendor, {}).items():
        yield from (replace(tile, **{name: value}) for value in values if value != getattr(tile, name))


def _resized(tile: Tile) -> list[Tile]:
    return [replace(tile, block_m=block_m, block_n=block_n, warps=warps) for block_m, block_n, warps in SPREAD]


def _settings(ladder: Sequence[Tile], gpu: Gpu) -> list[Tile]:
    """Tiles whose settings, apart from their sizes, are worth a try at every size. The likeliest is first."""
    if gpu.vendor == "amd":  # There the config's settings matter more than its sizes.
        return [ladder[0] if ladder else Tile(*SPREAD[0], stages=1)]
    loads = (True, False) if gpu.family in FAMILIES_WITH_DESCRIPTORS else (False,)
    depths = (3, 2) if gpu.vendor == "nvidia" else (2,)
    precisions = dict.fromkeys((tile.fp16_sums, tile.int8_values) for tile in ladder) or [(False, False)]
    return [
        Tile(*SPREAD[0], stages, descriptors=descriptors, fp16_sums=fp16_sums, int8_values=int8_values)
        for fp16_sums, int8_values in precisions
        for descriptors in loads
        for stages in depths
    ]


def _is_plausible(tile: Tile, gpu: Gpu, head_size: int) -> bool:
    if is_wide(head_size):
        head_size = WIDE_SPAN
    fits_registers = tile.block_m * (tile.block_n + head_size) <= tile.warps * MOST_VALUES_PER_WARP
    # Each stage holds a tile of K and of V, at one byte a number at the least.
    fits_memory = 2 * tile.stages * tile.block_n * head_size <= gpu.shared_memory
    return fits_registers and fits_memory and tile.stages <= MOST_STAGES and tile.block_m >= 4 * tile.warps
