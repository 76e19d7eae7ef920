"""What the backends built on our own Triton kernels share."""

from __future__ import annotations

import functools
import math
from typing import Any

import torch
from torch import Tensor

from .... import __version__
from ....kernels import MAX_HEAD_SIZE, hopper
from ....kernels.configs import config, tile_choice
from ....kernels.configs.tile import Tile
from ....system import tritons
from ....system.command import pack_command
from ....system.errors import UserError
from ....system.gpu import Gpu, detect
from ...backend import HALF_DTYPES, Backend, Limits, Unsupported
from ...call import Call
from ...outside import describe_error
from ...state import tuned_tiles

# The interpreter runs any tile and FP8 too, and takes its time per step, so it gets a config with large tiles.
INTERPRETER_FAMILY = "ada"
# Up to so many keys, quantising Q costs more than it saves. Hopper's is measured, and the Radeons' are from
# instruction counts: without a matrix unit, INT8 always pays.
FEW_KEYS, FEW_KEYS_BY_FAMILY = 128, {"hopper": 6144, "rdna2": 0}
NARROW_HEAD = 64  # Up to this size the softmax bounds Hopper's kernel, and INT8 only adds to it.
BIASED_KEYS = 4096  # A call with biases takes the tiles for so many keys. Those for video have no registers to spare.
MANY_QUERIES = 16_384  # over all heads. A smaller call costs little either way, and runs as it was asked to.


@functools.cache
def _load() -> Any:
    """The kernels' launcher module, or why there is none."""
    try:
        from ....kernels import forward
    except Exception as error:
        return f"Triton fails to load ({describe_error(error)}); `{pack_command('doctor')}` looks for the cause"
    return forward


def interpreting() -> bool:
    if isinstance(_load(), str):
        return False
    from ....kernels.launcher.dialect import INTERPRETING

    return INTERPRETING


def config_family(gpu: Gpu) -> str:
    return INTERPRETER_FAMILY if gpu.vendor == "none" else gpu.family


def is_many_short(call: Call) -> bool:
    return (
        tile_choice.is_short(call.query.shape[2], call.key.shape[2]) and math.prod(call.query.shape[:3]) >= MANY_QUERIES
    )


def fits_hopper(kernel: str, call: Call) -> bool:
    return hopper.takes(kernel, call.tensors, call.mask, call.causal, call.softmax_scale, _gpu(call.query.device))


class Bundled(Backend):
    kernel: str
    gives_lse = True
    limits = Limits((*HALF_DTYPES, torch.float32), MAX_HEAD_SIZE, other_value_size=True, masks=True, oblong_causal=True)

    def why_unavailable(self, device: torch.device) -> str | None:
        if refusal := tritons.refusal(detect(device)):
            return refusal
        if isinstance(loaded := _load(), str):
            return loaded
        if device.type != "cuda" and not (device.type == "cpu" and interpreting()):
            return "it needs an NVIDIA or AMD GPU (TRITON_INTERPRET=1 runs it on the CPU, very slowly)"
        try:
            self.ladder(device, head_size=64)
        except (config.NoTiles, UserError) as error:
            return str(error).rstrip(".")
        return None

    def is_exact_for(self, call: Call) -> bool:
        # A GPU scales float32 into fp16, which only a user can ask for. The interpreter computes in float32.
        return super().is_exact_for(call) and (call.query.dtype != torch.float32 or interpreting())

    def ladder(self, device: torch.device, head_size: int, keys: int | None = None) -> tuple[Tile, ...]:
        own = tuned_tiles.ladder(device, self.kernel, head_size, keys)
        try:
            return (*own, *tile_choice.ladder(config_family(detect(device)), self.kernel, head_size, keys))
        except config.NoTiles:
            if own:
                return own
            raise

    def tiles(self, call: Call, hand_set: Tile | None = None) -> tuple[Tile, ...]:
        keys, has_pair_mask = call.key.shape[2], call.mask is not None and call.mask.shape[2] > 1
        if has_pair_mask or (call.mask is not None and call.mask.is_floating_point()):
            keys = min(keys, BIASED_KEYS)
        try:
            tiles = self.ladder(call.query.device, max(call.query.shape[3], call.value.shape[3]), keys)
        except config.NoTiles as error:
            raise Unsupported(str(error)) from None
        if not fits_hopper(self.kernel, call):
            tiles = tuple(tile for tile in tiles if not tile.teams) or tiles
        queries = call.query.shape[2] * call.query.shape[1] // max(call.key.shape[1], 1)
        tiles = tile_choice.suited(tiles, detect(call.query.device), queries, keys, has_pair_mask)
        return tuple(dict.fromkeys((hand_set, *tiles) if hand_set else tiles))

    def run(self, call: Call, tile: Tile | None, overflow: Tensor | None) -> Tensor:
        query, gpu = call.query, _gpu(call.query.device)
        scale = query.shape[3] ** -0.5 if call.scale is None else call.scale
        return _load().forward(
            self.kernel, query, call.key, call.value, call.mask, call.causal, scale, tile, gpu, overflow, lse=call.lse
        )

    def competes(self, device: torch.device) -> bool:
        return super().competes(device) and not interpreting()

    def build(self) -> str:
        return f"Attention Pack {__version__}"


class Quantised(Bundled):
    def hands_over(self, call: Call) -> tuple[str, str] | None:
        device, queries = call.query.device, math.prod(call.query.shape[:3])
        if queries < MANY_QUERIES or (gpu := _gpu(device)).vendor == "none":
            return None
        reason = _why_faster_unquantised(call, gpu)
        if reason is None or self.why_unavailable(device) or self.refusals(call):
            return None
        return "fa2_triton", f"runs calls with {reason} unquantised"


def _why_faster_unquantised(call: Call, gpu: Gpu) -> str | None:
    if call.key.shape[2] <= FEW_KEYS_BY_FAMILY.get(gpu.family, FEW_KEYS) or is_many_short(call):
        return "so few keys"
    if not fits_hopper("fa2", call):
        return None
    if call.query.shape[3] <= NARROW_HEAD:
        return "such narrow heads"
    # Hopper's products in floats start from the biases, which those in INT8 cannot.
    return "a bias per key" if call.mask is not None and call.mask.is_floating_point() else None


_gpu = functools.cache(detect)
