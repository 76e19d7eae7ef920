import math
import random

import pytest

from attention_pack.kernels.configs import config, tile_choice
from attention_pack.kernels.configs.tile import Tile
from attention_pack.system.gpu import named
from attention_pack.tools.tuning.tile_search import candidates


def search(arch, seconds_of):
    """Every tile that gets tried from the unknown GPU's config, with its time; None where it does not work."""
    tried = {}
    ladder = tile_choice.ladder("unknown", "fa2", 128)
    while tiles := candidates(ladder, {tile: time for tile, time in tried.items() if time}, tried, named(arch), 128):
        tried[tiles[0]] = seconds_of(tiles[0])
    return tried


def distance(tile, other):
    sizes = sum(abs(math.log2(getattr(tile, name) / getattr(other, name))) for name in ("block_m", "block_n", "warps"))
    settings = ("waves_per_eu", "descriptors", "max_registers", "transposed_v", "halved_head")
    return sizes + abs(tile.stages - other.stages) + sum(getattr(tile, n) != getattr(other, n) for n in settings)


@pytest.mark.parametrize(
    ("arch", "best"),
    [
        ("sm90", Tile(64, 64, 4, 3, descriptors=True, max_registers=168)),
        ("sm89", Tile(256, 64, 8, 4)),
        ("gfx1100", Tile(128, 16, 8, 1, waves_per_eu=6, transposed_v=True)),
    ],
)
def test_it_climbs_to_the_best_tile_in_few_trials(arch, best):
    tried = search(arch, lambda tile: 1 + 0.1 * distance(tile, best))
    assert best in tried
    assert len(tried) < 80


def test_on_a_radeon_new_sizes_keep_the_configs_settings():
    first = Tile(64, 32, 4, 1, transposed_v=True)
    tiles = candidates([first], {}, [first], named("gfx1100"), 128)
    assert {(tile.transposed_v, tile.stages) for tile in tiles} == {(True, 1)}


def test_it_crosses_a_valley():
    near, far = Tile(128, 128, 8, 3, descriptors=True), Tile(64, 32, 4, 3, descriptors=True)
    assert far in search("sm90", lambda tile: 0.5 if tile == far else 1 + 0.1 * distance(tile, near))


@pytest.mark.parametrize("seed", range(10))
def test_it_ends_whatever_the_times_and_keeps_to_the_vendors_settings(seed):
    generator = random.Random(seed)
    amd, nvidia = (
        search(arch, lambda _: generator.choice([None, 1 + generator.random()])) for arch in ("gfx1201", "sm86")
    )
    assert max(len(amd), len(nvidia)) < 200
    assert not any(tile.descriptors or tile.max_registers for tile in amd)
    assert not any(tile.descriptors or tile.waves_per_eu for tile in nvidia)


def test_the_search_goes_on_among_portable_tiles_when_hoppers_kernel_leads():
    teams, portable = Tile(64, 128, 4, 2, descriptors=True, teams=True), Tile(64, 64, 4, 3, descriptors=True)
    tiles = candidates([teams, portable], {teams: 1.0, portable: 1.2}, [teams, portable], named("sm90"), 128)
    assert Tile(64, 64, 4, 4, descriptors=True) in tiles
    assert not any(tile.teams for tile in tiles)


def test_the_sparse_search_keeps_its_block_and_tries_both_precisions():
    ladder = tile_choice.ladder("ada", "sparse", 128)
    tiles = candidates(ladder, {ladder[0]: 1.0}, ladder, named("sm89"), 128, "sparse")
    assert all(map(config.fits_sparse, tiles))
    assert {tile.int8_values for tile in tiles} == {False, True}
