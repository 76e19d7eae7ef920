import random

import pytest
import torch

from attention_pack.attention_backends.adapters.bases.bundled import INTERPRETER_FAMILY
from attention_pack.attention_backends.registry import BACKENDS
from attention_pack.attention_backends.state import tuned_tiles
from attention_pack.kernels.configs import config, config_file, tile_choice
from attention_pack.kernels.configs.tile import Tile
from attention_pack.system.errors import UserError
from attention_pack.system.gpu import named
from attention_pack.tools.tuning import config_exchange
from attention_pack.tools.tuning.config_exchange import export_config, import_config, reset
from sandbox.locations import ROOT

CPU = torch.device("cpu")
FIRST_RELEASES = (ROOT / "tests" / "kernels" / "samples" / "config_v1.toml").read_text("utf-8")
TILE = Tile(16, 256, 1, 7)
HEAD_SIZES = (1, 20, 21, 32, 33, 40, 41, 64, 65, 80, 81, 128, 129, 256)
CALLS = [
    (kernel, size, keys) for kernel in config.DENSE_KERNELS for size in HEAD_SIZES for keys in (77, 1025, 16384, 10**5)
]


def ladders():
    both = (tuned_tiles.ladder(CPU, *call) + tile_choice.ladder(INTERPRETER_FAMILY, *call) for call in CALLS)
    return [tuple(dict.fromkeys(ladder)) for ladder in both]


@pytest.mark.parametrize("seed", range(5))
def test_another_user_gets_the_same_ladder_for_every_call(seed, tmp_path, monkeypatch):
    generator, shipped = random.Random(seed), ladders()
    for stages in range(1, 9):
        kernel, size = generator.choice(config.DENSE_KERNELS), generator.choice([40, 64, 80, 128])
        tuned_tiles.save(CPU, kernel, size, Tile(16, 256, 1, stages), generator.choice([1024, 16384, None]))
    tuned, path = ladders(), tmp_path / "my 7900 XTX ü.toml"
    export_config(CPU, path)

    monkeypatch.setenv("ATTENTION_PACK_HOME", str(tmp_path / "other"))
    assert ladders() == shipped != tuned
    import_config(CPU, path)
    assert ladders() == tuned
    reset(CPU)
    assert ladders() == shipped


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_that_notepad_saved_imports_and_the_earlier_one_is_kept(tmp_path, encoding):
    earlier = import_config(CPU, config_file.CONFIG_FOLDER / "unknown.toml").read_text()
    tuned_tiles.save(CPU, "fa2", 64, TILE)
    export_config(CPU, path := tmp_path / "a.toml")
    tuned_tiles.clear(CPU)
    path.write_bytes(path.read_text().replace("\n", "\r\n").encode(encoding))

    target = import_config(CPU, path)

    assert tuned_tiles.ladder(CPU, "fa2", 64, 100)[0] == TILE
    assert [kept.read_text() for kept in target.parent.glob("*.replaced-*")] == [earlier]


def test_refusals_change_nothing(tmp_path):
    with pytest.raises(UserError, match="no tuned tiles"):
        export_config(CPU, tmp_path / "a.toml")
    tuned_tiles.save(CPU, "fa2", 64, TILE)
    (path := tmp_path / "a.toml").write_text("version = 1\nfamly = 'x'")
    with pytest.raises(UserError, match="exists already"):
        export_config(CPU, path)
    with pytest.raises(UserError, match="Cannot write"):
        export_config(CPU, tmp_path / "no folder" / "a.toml")
    with pytest.raises(UserError, match=r"a\.toml: famly"):
        import_config(CPU, path)
    with pytest.raises(UserError, match="for the rdna3 family"):
        import_config(CPU, config_file.CONFIG_FOLDER / "rdna3.toml")
    assert tuned_tiles.own_config(CPU) is None


def test_a_config_borrows_the_shipped_rows_of_kernels_that_it_lacks(tmp_path):
    (path := tmp_path / "a.toml").write_text(FIRST_RELEASES.replace('"rdna3"', '"unknown"'), "utf-8")
    import_config(CPU, path)
    assert BACKENDS["fa2_triton"].ladder(CPU, 40, 256)[0] == Tile(16, 16, 1, 1)
    assert BACKENDS["sage_triton_int8"].ladder(CPU, 128) == tile_choice.ladder(INTERPRETER_FAMILY, "sage_int8", 128)


def test_a_tuned_sparse_tile_is_exported(tmp_path):
    tuned_tiles.save(CPU, "sparse", 128, tile := Tile(64, 32, 8, 3, int8_values=True))
    export_config(CPU, path := tmp_path / "a.toml")
    assert config_file.read(path).ladder("sparse", 128)[0] == tile


def test_an_rtx_50_keeps_the_config_that_it_had_as_a_blackwell(monkeypatch):
    for module in (tuned_tiles, config_exchange):
        monkeypatch.setattr(module, "detect", lambda _: named("sm120"))
    (path := tuned_tiles.config_path("blackwell")).parent.mkdir()
    path.write_text(FIRST_RELEASES.replace('"rdna3"', '"blackwell"'), "utf-8")
    assert tuned_tiles.ladder(CPU, "fa2", 40, 256) == (Tile(16, 16, 1, 1),)
    assert import_config(CPU, path).name == "rtx50.toml"
    reset(CPU)
    assert tuned_tiles.own_config(CPU) is None
    assert len(list(path.parent.glob("*.replaced-*"))) == 2
