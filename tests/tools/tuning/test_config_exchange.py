import random

import pytest
import torch

from attention_pack.attention_backends import tuned_tiles
from attention_pack.attention_backends.bundled import INTERPRETER_FAMILY
from attention_pack.kernels import config
from attention_pack.kernels.tile import Tile
from attention_pack.system.errors import UserError
from attention_pack.tools.tuning.config_exchange import export_config, import_config, reset

CPU = torch.device("cpu")
TILE = Tile(16, 256, 1, 7)
HEAD_SIZES = (1, 20, 21, 32, 33, 40, 41, 64, 65, 80, 81, 128, 129, 256)
CALLS = [(kernel, size, keys) for kernel in config.KERNELS for size in HEAD_SIZES for keys in (77, 1025, 16384, 10**5)]


def ladders():
    both = (tuned_tiles.ladder(CPU, *call) + config.ladder(INTERPRETER_FAMILY, *call) for call in CALLS)
    return [tuple(dict.fromkeys(ladder)) for ladder in both]


@pytest.mark.parametrize("seed", range(5))
def test_another_user_gets_the_same_ladder_for_every_call(seed, tmp_path, monkeypatch):
    generator, shipped = random.Random(seed), ladders()
    for stages in range(1, 9):
        kernel, size = generator.choice(config.KERNELS), generator.choice([40, 64, 80, 128])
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
    earlier = import_config(CPU, config.CONFIG_FOLDER / "unknown.toml").read_text()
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
        import_config(CPU, config.CONFIG_FOLDER / "rdna3.toml")
    assert tuned_tiles.own_config(CPU) is None
