import dataclasses
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from attention_pack.kernels import MAX_HEAD_SIZE
from attention_pack.kernels.configs import config, config_file, tile_choice
from attention_pack.kernels.configs.tile import CHOICES, Tile
from attention_pack.system.errors import UserError
from attention_pack.system.gpu import FAMILIES, RADEON_FAMILIES, named

SAMPLE = Path(__file__).parent / "samples" / "config_v1.toml"
TEXT = SAMPLE.read_text("utf-8")
WITH_FP8 = {"rdna4", "ada", "hopper", "blackwell", "rtx50"}
WITH_INT8_VALUES = {"rdna4", "ampere", "ada", "hopper", "rtx50"}


def test_there_is_one_file_for_each_family():
    assert {path.stem for path in config_file.CONFIG_FOLDER.glob("*.toml")} == set(FAMILIES)


@pytest.mark.parametrize("family", FAMILIES)
def test_each_head_size_has_tiles_or_a_reason(family):
    shipped = config_file.load(family)
    assert any(word in shipped.evidence.lower() for word in ("measured", "emulated", "compile-checked"))
    assert shipped.row("fa2", MAX_HEAD_SIZE).max_head_size == MAX_HEAD_SIZE
    assert shipped.ladder("fa2", 1024)
    for kernel in config.DENSE_KERNELS:
        assert max(row.reach for row in shipped.kernels[kernel]) == (config.widest_head(kernel), float("inf"))
    assert any(row.tiles for row in shipped.kernels["sage_fp8"]) == (family in WITH_FP8)
    assert any(row.tiles for row in shipped.kernels["sage_int8"]) == (family in WITH_INT8_VALUES)


@pytest.mark.parametrize("family", RADEON_FAMILIES)
def test_32x16_is_on_every_radeon_ladder(family):
    shipped = config_file.load(family)
    for row in (row for kernel in config.DENSE_KERNELS for row in shipped.kernels[kernel] if row.tiles):
        last = row.tiles[-1]
        assert (last.block_m, last.block_n, last.warps, last.stages) == (32, 16, 2, 1)
    gpu = named(next(iter(FAMILIES[family])))
    for head_size, hints in ((64, [4, 3]), (128, [3, 4])):
        pinned = tile_choice.pinned_32x16(gpu, head_size)
        assert pinned[0] == shipped.ladder("sage", head_size)[-1]
        assert [tile.waves_per_eu for tile in pinned] == hints


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_with_int8_has_sparse_tiles(family):
    has = [any(row.tiles for row in config_file.load(family).kernels[kernel]) for kernel in ("sage", "sparse")]
    assert has[0] == has[1]


def test_a_sparse_tile_must_hold_one_block_of_queries(tmp_path):
    text = (config_file.CONFIG_FOLDER / "cdna.toml").read_text()
    (path := tmp_path / "own.toml").write_text("block_m = 128".join(text.rsplit("block_m = 64", 1)))
    with pytest.raises(UserError, match=r"sparse\[1\].tiles: block_m must be 64"):
        config_file.read(path)


@pytest.mark.parametrize(
    ("arch", "name", "call", "in_fp16"),
    [
        ("sm86", "NVIDIA GeForce RTX 3060", (4608, 4608, False), True),
        ("sm89", "NVIDIA GeForce RTX 4090 Laptop GPU", (32_760, 512, False), True),
        ("sm120", "NVIDIA GeForce RTX 5090", (4608, 4608, False), True),
        ("sm89", "NVIDIA GeForce RTX 4090", (1024, 1024, False), False),
        ("sm89", "NVIDIA GeForce RTX 4090", (4096, 77, False), False),
        ("sm89", "NVIDIA GeForce RTX 4090", (4608, 4608, True), False),
        ("sm89", "NVIDIA RTX 6000 Ada Generation", (4608, 4608, False), False),
        ("sm80", "NVIDIA A100", (4608, 4608, False), False),
    ],
)
@pytest.mark.parametrize("kernel", ["fa2", "sage"])
def test_only_a_geforce_sums_in_fp16_and_only_where_the_copy_of_v_pays(kernel, arch, name, call, in_fp16):
    gpu = dataclasses.replace(named(arch), name=name)
    assert tile_choice.suited(tile_choice.ladder(gpu.family, kernel, 128), gpu, *call)[0].fp16_sums == in_fp16


def test_32x16_on_nvidia():
    assert tile_choice.pinned_32x16(named("sm89"), 128) == (Tile(32, 16, 2, 1, max_registers=128),)
    assert tile_choice.pinned_32x16(named("sm89"), 160) == (Tile(32, 16, 2, 1),)
    with pytest.raises(config.NoTiles, match="Turing"):
        tile_choice.pinned_32x16(named("sm75"), 64)


def test_the_narrowest_row_serves():
    sample = config_file.read(SAMPLE)
    assert sample.ladder("fa2", 40, keys=256) == (Tile(16, 16, 1, 1),)
    longer = (Tile(64, 16, 4, 1, transposed_v=True), Tile(32, 16, 2, 1, waves_per_eu=4))
    assert sample.ladder("fa2", 64, keys=257) == sample.ladder("fa2", 64) == longer
    with pytest.raises(config.NoTiles, match="too slow there"):
        sample.ladder("fa2", 65, keys=77)
    with pytest.raises(config.NoTiles, match="no sage tiles for head size 128"):
        sample.ladder("sage", 128)


@pytest.mark.parametrize(
    ("encoding", "line_end"), [("utf-8-sig", "\r\n"), ("utf-16", "\r\n"), ("utf-16-be", "\n"), ("utf-8", "\r")]
)
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, encoding, line_end):
    path = tmp_path / "meine Karte ü.toml"
    path.write_bytes(TEXT.replace("\n", line_end).encode(encoding))
    assert config_file.read(path) == config_file.read(SAMPLE)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("block_m = 64", "blok_m = 64", "fa2[2].tiles[1].blok_m: unknown key. Did you mean 'block_m'?"),
        ("block_m = 64", "BLOCK_M = 64", "fa2[2].tiles[1].BLOCK_M: unknown key. Did you mean 'block_m'?"),
        ("warps = 4", "num_warps = 4", "num_warps: unknown key. Did you mean 'warps'?"),
        ("block_m = 64", "block_m = 48", "fa2[2].tiles[1]: block_m is 48; use one of 16, 32"),
        ("block_m = 64", 'block_m = "64"', "fa2[2].tiles[1].block_m: must be a whole number, not '64'"),
        ("block_m = 64", "block_m = 64.0", "block_m: must be a whole number"),
        ("warps = 1", "warps = true", "fa2[1].tiles[1].warps: must be a whole number"),
        ("transposed_v = true", "transposed_v = 1", "transposed_v: must be true or false"),
        ("transposed_v = true", "transposed_v = True", "transposed_v = True"),
        ("warps = 4, ", "", "fa2[2].tiles[1].warps: missing"),
        ("max_keys = 256\n", "", "fa2[2].max_head_size: an earlier row covers the same calls"),
        ("max_keys = 256", "max_keys = 0", "fa2[1].max_keys: must be at least 1"),
        ("max_head_size = 128", "max_head_size = 2048", "fa2[3].max_head_size: must be from 1 to 1024"),
        ('"too slow there"', '" "', "fa2[3].tiles: give either at least one tile"),
        ("tiles = [", "tiles = [3, ", "fa2[1].tiles[1]: must be a table with the keys block_m, block_n"),
        ("max_keys", "max_key", "fa2[1].max_key: unknown key. Did you mean 'max_keys'?"),
        ("[[sage]]", "[sage]", "sage: must be rows headed [[sage]]"),
        ("[[sage]]", "[[sgae]]", "sgae: unknown key. Did you mean 'sage'?"),
        ('"rdna3"', '"RDNA 3"', "family: 'RDNA 3' is not a GPU family. Did you mean 'rdna3'?"),
        ('"rdna3"', "rdna3", "family = rdna3"),
        ('"Measured on a Radeon™ RX 7900 XTX"', '""', "evidence: say how"),
        ("version = 1", "version = 2", "version: this pack reads version 1, not 2"),
        (TEXT, "", "version: missing"),
    ],
    ids=lambda text: text[:24],
)
def test_a_mistake_names_the_file_and_the_key(tmp_path, old, new, message):
    path = tmp_path / "mine.toml"
    path.write_text(TEXT.replace(old, new, 1), "utf-8")
    with pytest.raises(UserError) as caught:
        config_file.read(path)
    assert str(caught.value).startswith(f"{path}: ")
    assert message in str(caught.value)


def test_an_oversized_file_is_refused(tmp_path):
    path = tmp_path / "model.toml"
    path.write_text(TEXT + "#" * config_file.MAX_FILE_BYTES, "utf-8")
    with pytest.raises(UserError, match=r"model\.toml"):
        config_file.read(path)


tiles = st.builds(Tile, **{name: st.sampled_from(choices) for name, choices in CHOICES.items() if name != "teams"})
tiles |= st.just(Tile(64, 128, warps=4, stages=2, teams=True))
words = st.text(min_size=1).map(str.strip).filter(bool)
sizes, keys = st.integers(1, MAX_HEAD_SIZE), st.none() | st.integers(1, 10**6)
row = st.builds(config.Row, sizes, st.lists(tiles, min_size=1, max_size=3).map(tuple), keys)
refusal = st.builds(config.Row, sizes, max_keys=keys, unsupported=words)
rows = st.lists(row | refusal, min_size=1, max_size=3, unique_by=lambda row: row.reach).map(tuple)


@settings(derandomize=True, max_examples=40, deadline=None, database=None)
@given(
    st.builds(
        config.Config,
        st.sampled_from(list(FAMILIES)),
        words,
        st.fixed_dictionaries(dict.fromkeys(config.DENSE_KERNELS, rows)),
    )
)
def test_what_is_written_reads_back(tmp_path_factory, written):
    path = tmp_path_factory.getbasetemp() / "written.toml"
    path.write_text(config_file.dumps(written), "utf-8")
    assert config_file.read(path) == written


def test_every_field_of_a_tile_has_its_choices():
    assert {field.name for field in dataclasses.fields(Tile)} == set(CHOICES)
