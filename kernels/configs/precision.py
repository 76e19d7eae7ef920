"""What a kernel multiplies, and what it sums in. Needs no torch and no Triton."""

from __future__ import annotations

from enum import Enum
from typing import NamedTuple

from ...system.gpu import Gpu
from .tile import Tile

FAMILIES_WITHOUT_BF16_DOT = ("rdna2",)


class Number(Enum):
    """Each value is Triton's name for the type."""

    FP32 = "float32"
    BF16 = "bfloat16"
    FP16 = "float16"
    FP8 = "float8e4nv"
    INT32 = "int32"
    INT8 = "int8"


# Kernel -> the operands of Q·K and of P·V. None follows the inputs.
OPERANDS: dict[str, tuple[Number | None, Number | None]] = {
    "fa2": (None, None),
    "sage": (Number.INT8, None),
    "sage_fp8": (Number.INT8, Number.FP8),
    "sage_int8": (Number.INT8, Number.INT8),
    "sparse": (Number.INT8, None),
}


class Precision(NamedTuple):
    inputs: Number
    scores: Number  # the operands of Q·K
    values: Number  # the operands of P·V
    sums: Number = Number.FP32  # what P·V adds a tile's keys up in

    @property
    def int8_scores(self) -> bool:
        return self.scores is Number.INT8

    @property
    def tile_sums(self) -> bool:
        """Whether each tile's product is summed apart, on a V that `values.py` has scaled to fit."""
        return self.sums is not Number.FP32

    @property
    def eight_bit_values(self) -> bool:
        """Such a V loses its mean, and is stored in transposed tiles."""
        return self.values in (Number.FP8, Number.INT8)

    @property
    def narrows_keys(self) -> bool:
        """Whether K is copied to fp16 with one scale. Q follows in the kernel."""
        return not self.int8_scores and self.scores is not self.inputs

    @property
    def narrows_values(self) -> bool:
        """Whether V is copied to a narrower float, with a scale per channel."""
        return self.values is not self.inputs and not self.tile_sums

    def needs_running_max(self, gpu: Gpu) -> bool:
        """FP8 has no range to spare for a fixed anchor, and gfx90a is reported to take subnormal fp16 as 0."""
        return self.tile_sums or self.values is Number.FP8 or (self.values is Number.FP16 and gpu.arch == "gfx90a")


def precision_of(kernel: str, inputs: Number, tile: Tile, gpu: Gpu, exact_fp32: bool = False) -> Precision:
    """Inputs that the GPU has no fast product for are scaled into fp16. With `exact_fp32`, float32 is not."""
    is_slow = (inputs is Number.FP32 and not exact_fp32) or gpu.family in FAMILIES_WITHOUT_BF16_DOT
    wide = Number.FP16 if is_slow else inputs
    scores, values = OPERANDS[kernel]
    if values is Number.INT8 or (tile.int8_values and kernel == "sparse"):
        return Precision(inputs, Number.INT8, Number.INT8, Number.INT32)
    if tile.fp16_sums:
        return Precision(inputs, scores or wide, values or Number.FP16, Number.FP16)
    return Precision(inputs, scores or wide, values or wide)
