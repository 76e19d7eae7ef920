"""Which blocks the odd keys make needed, against the same rule in torch."""

import pytest
import torch

from attention_pack.kernels.common.specialization import spec_for
from attention_pack.kernels.configs.tile import Tile
from attention_pack.kernels.forward import precision_for
from attention_pack.kernels.launcher.launch import on_device
from attention_pack.kernels.operands.quantize import SCALE_PADDING
from attention_pack.kernels.sparse import BLOCK, odd_keys
from attention_pack.kernels.sparse.packing import PackedKeys, PackedQueries
from attention_pack.kernels.sparse.ranking import NEEDED
from attention_pack.kernels.sparse.tiles import Launcher
from attention_pack.system.gpu import detect

pytestmark = pytest.mark.slow
KEY_HEADS, GROUP, SIZE, EXACT_BLOCKS = 2, 2, 32, 3
QUERY_BLOCKS, KEY_BLOCKS, TABLE_WIDTH = odd_keys.STRETCH.value + 2, 70, 128  # two stretches and two chunks


@pytest.mark.parametrize("block_n", [32, 64])
def test_every_odd_key_is_tried_against_every_query_of_its_group(device, block_n):
    heads, key_count = KEY_HEADS * GROUP, KEY_BLOCKS * BLOCK
    q = torch.randint(-127, 128, (heads, QUERY_BLOCKS * BLOCK, SIZE), dtype=torch.int8)
    k = torch.randint(-127, 128, (KEY_HEADS, key_count, SIZE), dtype=torch.int8)
    scales = 2.0 ** torch.randint(-1, 1, (KEY_HEADS, key_count // block_n * (block_n + SCALE_PADDING.value)))
    is_odd = torch.rand(KEY_HEADS, key_count) < 0.045  # Each list is longer than a block.
    bars = torch.randint(90_000, 130_000, q.shape[:2]) + 0.25
    kept = torch.tensor([1, KEY_BLOCKS, 1, 1], dtype=torch.int32)  # The second head is dense, and not rated.

    tried = is_odd & (torch.arange(key_count) >= EXACT_BLOCKS * BLOCK)
    scored = (k * (scales[:, :key_count] * tried)[:, :, None]).repeat_interleave(GROUP, 0)
    passes = (q.float() @ scored.mT > bars[:, :, None]).view(heads, QUERY_BLOCKS, BLOCK, KEY_BLOCKS, BLOCK)
    expected = passes.any(4).any(2) & (kept < KEY_BLOCKS)[:, None, None]
    assert 0.02 < expected.float().mean() < 0.2

    worth = torch.zeros(heads, QUERY_BLOCKS, TABLE_WIDTH, dtype=torch.int32, device=device)
    queries = PackedQueries(q.to(device), None, None, None)
    keys = PackedKeys(*[None] * len(PackedKeys._fields))._replace(
        rows=k.to(device), scales=scales.to(device), clear=worth, distances=(1 + 99.0 * is_odd).to(device)
    )
    gpu, tile = detect(device), Tile(BLOCK, block_n, warps=4, stages=2)
    spec = spec_for(precision_for("sparse", torch.float16, tile, gpu), tile, gpu, SIZE, SIZE)
    run = Launcher(spec, tile, gpu, on_device)
    odd_keys.mark_needed_blocks(queries, keys, bars.to(device), kept.to(device), worth, EXACT_BLOCKS, run)

    ratings = torch.where(expected, NEEDED.value + TABLE_WIDTH - 1 - torch.arange(KEY_BLOCKS), 0)
    assert torch.equal(worth[:, :, :KEY_BLOCKS].cpu(), ratings.int())
    assert not worth[:, :, KEY_BLOCKS:].any()
