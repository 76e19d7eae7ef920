import shutil
import threading
from dataclasses import replace
from pathlib import Path

import psutil
import pytest
import torch

from attention_pack.attention_backends.adapters import sparse_triton
from attention_pack.attention_backends.auto import measurements
from attention_pack.attention_backends.registry import BACKENDS
from attention_pack.attention_backends.state import stored, tuned_tiles
from attention_pack.kernels.configs import tile_choice
from attention_pack.kernels.configs.tile import Tile
from attention_pack.system.errors import UserError
from attention_pack.system.gpu import named
from attention_pack.tools.harness.compile_pool import CompilePool
from attention_pack.tools.harness.inputs import call_for
from attention_pack.tools.harness.shapes import NAMED_SHAPES, parse_shapes
from attention_pack.tools.tuning import tile_search
from attention_pack.tools.tuning import tuner as tuner_module
from attention_pack.tools.tuning.journal import DIED, Journal
from attention_pack.tools.tuning.searches import lightened
from attention_pack.tools.tuning.tuner import Options, Tuner
from support.deaths import dying_in
from support.planted_faults import plant_fixture  # noqa: F401

CPU = torch.device("cpu")
(SHAPE,) = parse_shapes(["1x1x16x16x32"])
TOPIC = f"fa2 | {SHAPE.describe()}"
IN_USE = next(tile for tile in tile_choice.ladder("ada", "fa2", 32, 16) if not tile.fp16_sums)  # as the interpreter
FIRST, SECOND, THIRD = Tile(64, 32, 4, 2), Tile(128, 128, 8, 2), Tile(64, 16, 4, 2)  # of the opening spread


def tuner(on_progress=lambda *_: None, **options):
    return Tuner(Options([SHAPE], ["fa2"], **{"device": "cpu", "budget": 600, **options}), on_progress)


def tile_in_use():
    return BACKENDS["fa2_triton"].tiles(call_for(SHAPE, CPU))[0]


def test_bad_tiles_cost_one_candidate_each_and_the_winner_is_used(plant, monkeypatch):
    monkeypatch.setattr(tuner_module, "COMPILE_AND_HANG_SECONDS", 8)
    faults = {IN_USE: "slow", FIRST: "zeros", SECOND: "dies", THIRD: "hangs"}
    launches = plant({f"fa2_triton {tile}": fault for tile, fault in faults.items()})

    report = tuner().run()

    trials = Journal(CPU).trials(TOPIC)
    assert report.state == "done"
    assert trials[FIRST].fault.startswith("wrong")
    assert "exit code 77" in trials[SECOND].fault
    assert "no answer within" in trials[THIRD].fault
    assert len(report.rejected) == 3
    assert report.tried == len(trials) > 10
    (winner,) = report.tiles
    assert winner.replaces
    assert winner.before_seconds > 0.3 > winner.seconds
    assert str(tile_in_use()) == winner.tile not in map(str, faults)
    (timing,) = measurements.tuned(CPU).entries().values()
    assert timing.bucket == measurements.Bucket.of(call_for(SHAPE, CPU))
    assert timing.fastest_first[0] == report.backends[0].auto_quantized

    made = len(launches())
    again = tuner().run()
    assert (again.state, again.tried, again.winners, len(launches())) == ("done", 0, report.winners, made)
    assert Journal(CPU).count_trials() == len(trials)
    assert not Journal(CPU).is_unfinished()

    afresh = tuner(lambda *_: afresh.report.tried and afresh.cancel(), fresh_once_tuned=True)
    assert (afresh.run().resumed, afresh.report.tried, Journal(CPU).count_trials()) == (0, 1, 1)
    assert str(tile_in_use()) == winner.tile


def test_a_broken_set_up_is_reported_and_tried_again_next_time(plant):
    plant({"fa2_triton": "raises"})
    report = tuner().run()
    assert "No tile of fa2_triton worked" in report.faults[0]
    assert "a planted failure" in report.faults[0]
    assert list(next(iter(measurements.tuned(CPU).entries().values())).seconds) == ["sdpa"]
    assert Journal(CPU).trials(TOPIC) == tuned_tiles.saved(CPU) == {}


def test_a_cancelled_run_resumes_and_a_budget_ends_it(plant):
    launches = plant({})
    first = tuner(lambda *_: first.report.tried >= 3 and first.cancel())
    assert first.run().state == "cancelled"
    done = {str(tile) for tile in Journal(CPU).trials(TOPIC)}
    assert len(done) == first.report.tried == 3
    assert not psutil.pid_exists(launches()[-1].pid)

    launches = plant({"fa2_triton": "hangs"})
    second = tuner(budget=3, fresh_once_tuned=True).run()
    assert (second.state, second.resumed) == ("out of time", 3)
    assert launches()[0].tile not in done
    assert len(Journal(CPU).trials(TOPIC)) == 3  # The tile that was cut off is not blamed.
    assert not tuned_tiles.saved(CPU)
    assert Journal(CPU).is_unfinished()


def test_starting_from_another_family_hides_this_ones_config(plant):
    launches = plant({})
    blind = tuner(lambda *_: blind.report.tried and blind.cancel(), start_from="unknown")
    blind.run()
    assert launches()[0].tile == str(tile_choice.ladder("unknown", "fa2", 32, 16)[0]) != str(IN_USE)


def test_only_tiles_that_compile_and_fit_are_launched(plant, monkeypatch):
    ladder = (Tile(16, 128, 1, 1), Tile(16, 16, 1, 1))
    small_radeon = replace(named("gfx1100"), shared_memory=4096)
    monkeypatch.setattr(tuner_module, "can_compile_for", lambda _: True)
    monkeypatch.setattr(CompilePool, "submit", lambda *job, real=CompilePool.submit: real(*job[:-1], small_radeon))
    monkeypatch.setattr(tile_search, "candidates", lambda _, __, tried, *___: [t for t in ladder if t not in tried])
    launches = plant({})

    report = tuner(jobs=2).run()

    assert (report.state, report.tried, report.tiles[0].tile) == ("done", 2, str(ladder[1]))
    assert "shared memory" in report.rejected[0]
    assert str(ladder[0]) not in {launch.tile for launch in launches()}


def test_two_tuners_do_not_share_a_gpu():
    searching, finished = threading.Event(), threading.Event()

    def hold(*_):
        if first.report.machine:
            searching.set()
            finished.wait()
            first.cancel()

    first = tuner(hold)
    thread = threading.Thread(target=first.run)
    thread.start()
    try:
        assert searching.wait(300)
        with pytest.raises(UserError, match="Another tuner"):
            tuner().run()
    finally:
        finished.set()
        thread.join()


def test_a_tile_is_barred_once_it_has_twice_taken_the_machine_down():
    for deaths in (1, 2):
        with dying_in(stored.of(CPU).folder / "tuning") as die, Journal(CPU).trying(TOPIC, FIRST):
            assert not Journal(CPU).trials(TOPIC)
            die()
        assert [entry.fault for entry in Journal(CPU).trials(TOPIC).values()] == [DIED] * (deaths - 1)
    Journal(CPU).clear()
    assert not Journal(CPU).trials(TOPIC)


def test_a_child_that_is_told_to_end_blames_no_tile(plant):
    plant({"fa2_triton": "is told to end"})
    with pytest.raises(UserError, match="stopped from outside"):
        tuner().run()
    assert not Journal(CPU).trials(TOPIC)
    assert not list((stored.of(CPU).folder / "tuning").iterdir())


def test_a_version_1_journal_still_reads():
    stored.of(CPU).folder.mkdir()
    shutil.copy(Path(__file__).with_name("samples") / "journal-v1.json", stored.of(CPU).folder / "tuner_journal.json")
    trials = Journal(CPU).trials(TOPIC)
    assert (trials[FIRST].seconds, trials[SECOND].fault) == (0.002, "wrong: it returned NaN or inf for finite inputs")
    assert Journal(CPU).conclusion(TOPIC)["winner"]["tile"] == str(FIRST)


def test_a_slow_card_tunes_on_fewer_heads():
    wan, flux = NAMED_SHAPES["wan-480p"], NAMED_SHAPES["flux"]
    light = lightened(wan, named("gfx1030"))
    assert (light.heads, light.queries, light.keys) == (1, wan.queries, wan.keys)
    assert lightened(flux, named("sm90")) == flux


@pytest.mark.parametrize(
    ("options", "words"),
    [({"budget": 0}, "budget"), ({"budget": float("nan")}, "budget"), ({"start_from": "rdna"}, "family")],
)
def test_bad_options_are_refused(options, words):
    with pytest.raises(UserError, match=words):
        tuner(**options)


@pytest.mark.slow
def test_sparse_tiles_are_judged_timed_and_then_used(monkeypatch):
    monkeypatch.setattr(sparse_triton, "FEWEST_KEYS", 1)
    monkeypatch.setattr(sparse_triton, "FEWEST_QUERIES", 1)
    monkeypatch.setattr(tile_search, "candidates", lambda ladder, _, tried, *__: [*{ladder[0]} - set(tried)])
    report = Tuner(Options([SHAPE], ["sparse"], device="cpu", budget=600)).run()
    (winner,) = report.tiles
    assert (winner.backend, report.rejected) == ("sparse_triton", [])
    assert [str(tile) for tile in tuned_tiles.ladder(CPU, "sparse", 32, 16)] == [winner.tile]
