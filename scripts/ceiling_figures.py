"""Calculates each kernel's speed on GeForce and Radeon cards from its compiled hot loop. It needs no GPU."""

# ruff: noqa: E402 (the pack has to be loaded before it can be imported)

from __future__ import annotations

import argparse
import contextlib
import dataclasses
from collections.abc import Iterator

from environment import load_pack

load_pack()

import torch

from attention_pack.kernels.configs import config, tile_choice
from attention_pack.kernels.launcher.compiler import Compiler
from attention_pack.system.gpu import named
from support import ceilings, listings, radeon

INT8_SHARES = {"fa2": 0, "sage": 0.5, "sage_fp8": 1, "sage_int8": 1}
SHAPES = {64: "sdxl", 128: "wan-480p"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--arch", nargs="+", choices=ceilings.CARDS, default=list(ceilings.CARDS))
    parser.add_argument("--head-size", type=int, choices=SHAPES, default=128)
    args = parser.parse_args()
    print("card, kernel, other instructions per 256 pairs, TOPS if nothing overlaps, TOPS if all does")
    for arch in args.arch:
        for name, loop in (radeon_loops if arch.startswith("gfx") else geforce_loops)(arch, args.head_size):
            others = loop.other_instructions * 4 * args.head_size * radeon.PAIRS / loop.operations
            print(ceilings.CARDS[arch], name, *map(round, (others, *loop.tops(arch))), sep=", ", flush=True)


def geforce_loops(arch: str, head_size: int) -> Iterator[tuple[str, ceilings.Loop]]:
    """Each kernel's first tile with either kind of sums, and sageattention 1.0.6, whose speed is reported."""
    for kernel in config.DENSE_KERNELS:
        with contextlib.suppress(config.NoTiles):
            tiles = tile_choice.ladder(named(arch).family, kernel, head_size)
            for tile in {each.fp16_sums: each for each in reversed(tiles)}.values():
                sass = listings.listing(arch, kernel, SHAPES[head_size], "sass", **dataclasses.asdict(tile))
                yield f"{kernel} ({tile})", ceilings.geforce_loop(sass)
    yield "sageattention 1.0.6", ceilings.geforce_loop(sageattention_listing(arch, head_size))


def sageattention_listing(arch: str, head_size: int) -> str:
    from sageattention.attn_qk_int8_per_block import _attn_fwd

    with torch.device("meta"):
        v, steps = torch.empty(1, 1, 4096, head_size, dtype=torch.float16), torch.empty(64)
    int8 = v.to(torch.int8)
    arguments = (int8, int8, v, steps, steps, v, *v.stride()[:3] * 4, 4096, 4096, 1, 1)
    constants = {"HEAD_DIM": head_size, "BLOCK_M": 128, "BLOCK_N": 64, "STAGE": 1}
    options = {"num_warps": head_size // 16, "num_stages": 3 if head_size == 64 else 4}
    return listings.disassembled(
        Compiler(named(arch))(_attn_fwd, (1, 1, 1), arguments, constants, options).asm["cubin"]
    )


def radeon_loops(arch: str, head_size: int) -> Iterator[tuple[str, ceilings.Loop]]:
    for kernel, int8_share in INT8_SHARES.items():
        with contextlib.suppress(config.NoTiles):
            tile = tile_choice.ladder(named(arch).family, kernel, head_size)[0]
            cost = radeon.loop_cost(arch, kernel, tile, head_size, torch.bfloat16)
            yield f"{kernel} ({tile})", ceilings.radeon_loop(arch, cost, int8_share)


if __name__ == "__main__":
    main()
