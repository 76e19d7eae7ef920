from concurrent.futures import wait
from dataclasses import replace

import pytest

from attention_pack.kernels.configs.tile import Tile
from attention_pack.system.gpu import named
from attention_pack.tools.harness.compile_pool import CompilePool
from attention_pack.tools.harness.session import Contender, Session
from attention_pack.tools.harness.shapes import NAMED_SHAPES

pytestmark = pytest.mark.slow

TILE = Tile(32, 16, 2, 1)


def submit(pool, *job):
    wait(pool.pending)
    return pool.submit(*job)


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    return tmp_path


def test_it_compiles_for_a_radeon_and_turns_down_what_does_not_fit(cache):
    gpu = replace(named("gfx1100"), shared_memory=9 * 1024)
    with CompilePool(1) as pool:
        assert submit(pool, NAMED_SHAPES["sdxl"], "fa2", TILE, gpu).result() is None
        assert len(list(cache.glob("*/*.hsaco"))) == 1
        large = submit(pool, NAMED_SHAPES["sdxl"], "fa2", Tile(128, 32, 8, 1), gpu)
        assert not pool.has_room
        assert "of shared memory, and this GPU has 9" in large.result()


def test_leaving_ends_the_compilers(cache):
    with CompilePool(1) as pool:
        (pending,) = pool.pending
    assert "the process died" in pending.result()


@pytest.mark.gpu
def test_a_launch_finds_in_the_cache_what_the_pool_compiled(cache):
    shape = NAMED_SHAPES["sdxl-mid"]
    with CompilePool(1) as pool, Session() as session:
        assert submit(pool, shape, "fa2", TILE, session.machine.gpu).result() is None
        compiled = set(cache.glob("*/*.ttir"))
        assert session.examine(shape, Contender("fa2_triton", TILE), 120)["error"] < 0.03
    assert set(cache.glob("*/*.ttir")) == compiled != set()
