"""All that an attention kernel is compiled for, as one constant: its tile, its heads and what the GPU is good at."""

from __future__ import annotations

import functools
import math
from typing import Any, NamedTuple

from ...system import packages, tritons
from ...system.gpu import Gpu
from ..configs.precision import Number, Precision
from ..configs.tile import FAMILIES_WITH_DESCRIPTORS, Tile
from ..launcher.dialect import INTERPRETING, tl
from ..operands.addressing import split_head
from ..operands.quantize import DOT_DEPTH


class Spec(NamedTuple):
    int8_scores: bool
    value_type: Any  # of P·V's operands
    sum_type: Any  # what it adds a tile's keys up in
    running_max: bool  # There is no fixed anchor.
    tile_sums: bool  # Each tile's product is summed apart, on a V with scales.
    top_weight_bits: float  # There, a row's largest weight in a tile,
    product_unit: float  # and what 1 in the product is worth.
    unsigned_weights: bool
    centred_values: bool
    lifted_weights: bool  # by FP8_HEADROOM

    block_m: int
    block_n: int
    k_size: int  # A head of `size` channels is held as a main part and a tail, which may be 0.
    k_main: int
    k_tail: int
    v_size: int
    v_main: int
    v_tail: int
    v_tiled: bool  # V is stored with each tile transposed
    lagged: bool
    mask_rows: int
    mask_aligned: bool
    pair_stages: int  # of the mainloop for a mask of pairs; 0 is none

    scarce_registers: bool  # Load late, hoist nothing and unroll nothing, or the mainloop spills.
    slow_rounding: bool  # Rounding to bf16 takes five instructions and to FP8 forty, so bits are moved instead.
    threadwise_products: bool  # No matrix unit: each thread multiplies a few queries by a few keys.
    row_sum_columns: int  # A row's sum is kept in so many parts, which no threads must share; 0 is whole.
    reordered_keys: bool  # The FP8 product wants its keys in an order of its own.
    short_fp8_sums: bool  # The FP8 product adds in few bits.
    tensor_memory: bool
    first_lane: bool  # Unless it is read from one lane, a number that all agree on takes vector registers and masks.
    checks_between_loops: bool  # A branch in the mainloop costs more than leaving it now and then.
    held_start: bool  # What a product starts from is filled in at each tile, unless the compiler cannot see its value.
    fenced_parts: bool  # The compiler would load both parts of a head before it multiplies one, and spill.
    alternate_keys: bool  # A lane holds the scores of every other key, so it cannot load their biases as a vector.
    sums_from_zero: bool  # If a warp's second product starts from another number, ptxas 12.9 waits for each in turn.
    halved_scale_loads: (
        bool  # A load that fills the threads keeps its layout, which the mainloop would convert at each tile.
    )


@functools.lru_cache(maxsize=256)
def spec_for(
    precision: Precision,
    tile: Tile,
    gpu: Gpu,
    k_size: int,
    v_size: int,
    mask_rows: int = 0,
    mask_aligned: bool = False,
    over_2gb: bool = False,
) -> Spec:
    amd, fp8 = gpu.vendor == "amd", precision.values is Number.FP8
    threadwise, rdna3 = has_no_matrix_unit(gpu), gpu.family in ("rdna3", "rdna3_5")
    # A descriptor fills a head up with zeros by itself, which measured faster than a head in two parts.
    in_parts = not uses_descriptors(tile, gpu)
    # A mask and 64-bit addresses take registers that RDNA2's tiles do not have to spare.
    halved = tile.halved_head or (gpu.family == "rdna2" and k_size <= 256 and (mask_rows > 0 or over_2gb))
    spec = Spec(
        precision.int8_scores,
        getattr(tl, precision.values.value),
        getattr(tl, precision.sums.value),
        precision.needs_running_max(gpu),
        precision.tile_sums,
        *_tile_weights(precision, gpu),
        precision.values is Number.INT8 and not amd,
        precision.eight_bit_values,
        fp8 and not precision.tile_sums,
        tile.block_m,
        tile.block_n,
        k_size,
        *split_head(k_size, DOT_DEPTH if precision.int8_scores else 16, in_parts, halved),
        v_size,
        *split_head(v_size, 16, in_parts, halved or _halves_values(precision, gpu, v_size)),
        v_tiled=precision.eight_bit_values or precision.tile_sums or tile.transposed_v,
        lagged=tile.lagged,
        mask_rows=mask_rows,
        mask_aligned=mask_aligned,
        pair_stages=pair_stages(precision, tile, gpu, max(k_size, v_size)) if mask_rows > 1 else 0,
        scarce_registers=amd,
        slow_rounding=amd,
        threadwise_products=threadwise,
        row_sum_columns=_row_sum_columns(tile, gpu),
        reordered_keys=precision.eight_bit_values and not amd,
        short_fp8_sums=fp8 and not amd,
        tensor_memory=gpu.arch.startswith("sm") and 100 <= int(gpu.arch[2:]) < 120,
        halved_scale_loads=not amd and tile.block_m >= 32 * tile.warps,
        sums_from_zero=gpu.family == "hopper" and tile.block_m > 16 * tile.warps,
        first_lane=amd,
        checks_between_loops=amd,
        held_start=rdna3 or (gpu.family == "rdna4" and precision.int8_scores),
        fenced_parts=rdna3,
        alternate_keys=rdna3,
    )
    # The compiler takes only wrapped fields for shapes, and the interpreter only bare ones.
    return spec if INTERPRETING else Spec(*map(tl.constexpr, spec))


def _tile_weights(precision: Precision, gpu: Gpu) -> tuple[float, float]:
    """The largest weight of a tile, in bits, and the product's unit."""
    if precision.values is Number.INT8:  # These are counted in fp16's smallest subnormal.
        return math.log2(127 if gpu.vendor == "amd" else 255) - 24, 2.0**-24
    return 4.0 if precision.values is Number.FP8 else 0.0, 1.0


def has_no_matrix_unit(gpu: Gpu) -> bool:
    return gpu.family == "rdna2" or gpu.arch.startswith("gfx10")


def _row_sum_columns(tile: Tile, gpu: Gpu) -> int:
    if has_no_matrix_unit(gpu) or (tile.block_n == 16 and gpu.vendor != "amd"):
        return tile.block_n  # A row of scores spans the warps, and summing it would take four barriers.
    return 8 if gpu.family == "hopper" else 0


def pair_stages(precision: Precision, tile: Tile, gpu: Gpu, head_size: int) -> int:
    """A mask of pairs is pipelined where shared memory has room for its tile, in float32 and twice."""
    needed = (tile.block_m + 2 * tile.block_n) * 2 * (head_size + -head_size % 32) + tile.block_m * tile.block_n * 8
    has_room = gpu.family in ("ampere", "ada", "rtx50") and needed < gpu.shared_memory
    return 2 if (has_room or gpu.family == "hopper") and tile.stages > 1 and not precision.tile_sums else 0


def uses_descriptors(tile: Tile, gpu: Gpu) -> bool:
    return tile.descriptors and gpu.family in FAMILIES_WITH_DESCRIPTORS


def launch_options(tile: Tile, gpu: Gpu) -> dict[str, Any]:
    hint = {"waves_per_eu": tile.waves_per_eu} if gpu.vendor == "amd" else {"maxnreg": tile.max_registers or None}
    return {"num_warps": tile.warps, "num_stages": tile.stages, **hint}


def _halves_values(precision: Precision, gpu: Gpu, v_size: int) -> bool:
    """A tile's own sums for a whole wide V would spill. So do two registers of RDNA2's INT8 kernel on Triton 3.6."""
    if precision.tile_sums:
        return v_size > 64
    triton = tritons.serving(gpu) if precision.int8_scores and gpu.family == "rdna2" and v_size > 64 else None
    return triton is not None and packages.release(triton.version) == (3, 6)
