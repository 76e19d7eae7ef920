"""`auto` goes by the tuner, then the shipped measurements, then a race; and where fallback goes."""

import json
import runpy
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from attention_pack.attention_backends import dispatch, status
from attention_pack.attention_backends.adapters.bases import bundled
from attention_pack.attention_backends.auto import measurements, race
from attention_pack.attention_backends.auto.host import Host
from attention_pack.attention_backends.calls import timer
from attention_pack.attention_backends.calls.bucket import Bucket
from attention_pack.attention_backends.dispatch import attend
from attention_pack.attention_backends.guard.guarded_run import GuardedRun
from attention_pack.attention_backends.plan import Request
from attention_pack.attention_backends.registry import BACKENDS, contenders
from attention_pack.attention_backends.state import tuned_tiles
from attention_pack.kernels.configs import config, config_file
from attention_pack.kernels.configs.tile import Tile
from attention_pack.system import gpu, state
from attention_pack.tools.benchmark.report import Case, Report
from attention_pack.tools.harness.row import Row
from attention_pack.tools.harness.workload import Workload
from sandbox.locations import ROOT
from support.calls import noise, normal_call, raises, right_output
from support.hard_inputs import relative_error

CPU = torch.device("cpu")


class Track:
    """Contenders that all compute with SDPA, and take the given seconds on a clock that only they advance."""

    def __init__(self, monkeypatch):
        self.now = 0.0
        self.seconds = {"sdpa": 0.04, "sdpa_flash": 0.03, "fa2_triton": 0.02, "sage_triton": 0.01}
        self.faults, self.launches = {}, []
        monkeypatch.setattr(timer, "perf_counter", lambda: self.now)
        sdpa = BACKENDS["sdpa"].run
        for name in self.seconds:

            def run(call, tile, overflow, name=name):
                self.now += self.seconds[name]
                self.launches.append(name)
                return self.faults.get(name, lambda out, tile: out)(sdpa(call, None, None), tile)

            monkeypatch.setitem(vars(BACKENDS[name]), "run", run)
            monkeypatch.setitem(vars(BACKENDS[name]), "competes", lambda device: True)
            monkeypatch.setitem(vars(BACKENDS[name]), "why_unavailable", lambda device: None)


@pytest.fixture
def track(monkeypatch):
    return Track(monkeypatch)


def winner(backend="auto", call=None, **request):
    call = call or normal_call()
    assert relative_error(attend(Request(backend, **request), call), right_output(call)) < 0.002
    return dispatch.planned(Request(backend, **request), call).backend.name


def ship(monkeypatch, folder, rows):
    """Measurements for the CPU, made by the real script from a real report."""
    shape = Workload("tiny", 1, 2, 48, 48, 64, "fp16").sizes()
    (folder / "bench.json").write_text(Report("shapes", {}, [Case("tiny", "", rows, shape)]).as_json(), "utf-16")
    monkeypatch.setattr(sys, "argv", ["ship", "sm_90", str(folder / "bench.json"), "--folder", str(folder)])
    runpy.run_path(str(ROOT / "scripts/ship_measurements.py"), run_name="__main__")
    (folder / "sm90.json").rename(folder / "cpu.json")
    monkeypatch.setattr(measurements, "SHIPPED_FOLDER", folder)


def test_the_race_picks_the_fastest_of_the_right_precision(track):
    assert winner("auto") == "fa2_triton"
    assert "sage_triton" not in track.launches
    assert winner("auto_quantized") == "sage_triton"
    assert winner("auto_quantized", full_precision=True) == "fa2_triton"
    assert status.tuning_state(CPU)["source"] == "race"


def test_comfyuis_own_attention_can_win(track):
    def own(call):
        track.now += 0.001
        return right_output(call).half()

    assert winner(call=normal_call(host=Host("attention_split", own))) == "comfyui"
    assert winner(call=normal_call(host=Host("attention_sage", own, quantized=True))) == "fa2_triton"


def test_a_fast_wrong_backend_does_not_win(track, logged):
    track.faults["fa2_triton"] = noise
    assert winner() == "sdpa_flash"
    [message] = logged()
    assert "fa2_triton returned wrong values" in message
    del track.faults["fa2_triton"]
    status.restore(CPU, "fa2_triton")
    assert winner() == "fa2_triton"


def test_the_winner_holds_for_the_bucket_and_after_a_restart(track):
    track.faults["sdpa"] = raises  # and so is caught anew after each restart
    assert winner() == "fa2_triton"
    track.seconds["sdpa_flash"] = 0.0001
    status.forget()
    assert winner(call=normal_call(shape=(1, 2, 60, 64))) == "fa2_triton"
    assert winner(call=normal_call(shape=(1, 2, 70, 64))) == "sdpa_flash"


@pytest.mark.parametrize("rows", [1, 48])
def test_a_bias_does_not_share_its_winner_with_a_mask_that_only_hides(track, rows):
    hiding = torch.zeros(1, 1, rows, 48, dtype=torch.float16)
    hiding[..., 40:] = torch.finfo(torch.float16).min
    assert winner(call=normal_call(mask=hiding == 0)) == "fa2_triton"
    track.seconds["sdpa_flash"] = 0.0001
    for mask, expected in ((hiding, "fa2_triton"), (hiding + torch.arange(48).half() / 48, "sdpa_flash")):
        status.forget()
        assert winner(call=normal_call(mask=mask)) == expected


def test_the_winner_is_stored_before_its_output_is_made(track, pack_home):
    stored = []
    track.faults["fa2_triton"] = lambda out, tile: stored.append(bool(list(pack_home.glob("*/raced.json")))) or out
    winner()
    assert (stored[0], stored[-1]) == (False, True)


def test_where_another_process_finishes_the_race_first_its_winner_stands(track, monkeypatch):
    def finish_elsewhere_first(*arguments):
        monkeypatch.setattr(race, "_race", lambda *_: {"sdpa": 0.1, "fa2_triton": 0.2})
        race.ranking(contenders(CPU, False), normal_call())
        return {"sdpa": 0.2, "fa2_triton": 0.1}

    monkeypatch.setattr(race, "_race", finish_elsewhere_first)
    assert winner() == "sdpa"


@pytest.mark.parametrize("failing_launch", [1, 2, 5])
def test_running_out_of_memory_costs_one_race_and_is_said(failing_launch, track, logged):
    def short_once(out, tile):
        if track.launches.count("fa2_triton") == failing_launch:
            raise torch.OutOfMemoryError("out of memory")
        return out

    track.faults["fa2_triton"] = short_once
    assert winner() == "sdpa_flash"
    [message] = logged()
    assert "fa2_triton dropped out" in message
    assert "out of memory" in message
    status.forget()
    assert winner() == "fa2_triton"


def test_a_stored_ranking_that_lacks_an_entrant_is_raced_again(track):
    winner()
    [(key, timing)] = measurements.raced(CPU).entries().items()
    measurements.raced(CPU).put(key, measurements.entry(timing.bucket, {"sdpa": 0.04, "sdpa_flash": 0.03}))
    status.forget()
    assert winner() == "fa2_triton"


def test_a_race_keeps_to_three_seconds_beyond_the_first_launches(track):
    track.seconds = {name: seconds * 15 for name, seconds in track.seconds.items()}
    assert race.ranking(contenders(CPU, True), normal_call())[0] == "sage_triton"
    assert track.now - sum(track.seconds.values()) < 3


@pytest.mark.parametrize("causal", [False, True])
def test_a_long_call_is_raced_on_a_slice(causal):
    tensor = torch.empty(1, 1, 1, 128).expand(1, 40, 75600, 128)
    sample = race.slice_of(normal_call()._replace(query=tensor, key=tensor, value=tensor, causal=causal))
    assert sample.pairs * 4 * 128 < 4e9
    assert (sample.mask, sample.causal) == (None, causal)
    assert sample.key.shape[2] == (sample.query.shape[2] if causal else 75600)


def test_the_tuner_goes_before_shipped_measurements_and_those_before_a_race(track, monkeypatch, tmp_path):
    seconds = {"auto": 1, "sage_triton_fp8": 2, "sage_triton": 3, "flash_attn": 4, "sdpa_flash": 5, "fa2_triton": 6}
    rows = [Row(name, "full", seconds=time) for name, time in seconds.items()]
    ship(monkeypatch, tmp_path, [*rows, Row("sdpa", "full", status="wrong")])
    assert (winner(), winner("auto_quantized")) == ("sdpa_flash", "sage_triton")
    assert track.launches == ["sdpa_flash", "sage_triton"]
    assert status.tuning_state(CPU)["source"] == "shipped"

    measurements.save_tuned(CPU, Bucket.of(normal_call(shape=(1, 4, 100, 64))), {"sdpa": 1.0, "fa2_triton": 2.0})
    run = GuardedRun()
    run.evaluate(lambda: attend(Request("auto"), normal_call()), CPU)
    assert run.calls == {"sdpa": 1}
    assert status.tuning_state(CPU)["source"] == "tuner"
    assert winner(call=normal_call(shape=(1, 2, 48, 32))) == "fa2_triton"
    assert winner(call=normal_call(shape=(1, 2, 600, 64))) == "fa2_triton"


@pytest.mark.parametrize(("timed", "fastest"), [(["sdpa"], "flash_attn"), (["sdpa", "flash_attn"], "sdpa")])
def test_an_installed_package_that_the_shipped_measurements_lack_gets_a_race(
    timed, fastest, track, monkeypatch, tmp_path
):
    stand_in = {"run": lambda call, *_: right_output(call).half(), "competes": bool, "why_unavailable": lambda _: None}
    for name, method in stand_in.items():
        monkeypatch.setitem(vars(BACKENDS["flash_attn"]), name, method)
    ship(monkeypatch, tmp_path, [Row(name, "full", seconds=time) for time, name in enumerate(timed, 1)])
    assert winner() == fastest


def test_a_lucky_time_for_sdpa_does_not_put_it_ahead_of_the_kernel_that_it_ran(track):
    track.seconds.update(sdpa=0.001, sdpa_flash=0.002)
    assert winner() == "sdpa_flash"
    call = normal_call(shape=(1, 2, 48, 32))
    measurements.save_tuned(CPU, Bucket.of(call), {"sdpa": 1.0, "sdpa_flash": 1.1, "fa2_triton": 1.2})
    assert winner(call=call) == "sdpa_flash"
    assert measurements.tuned(CPU).entries()[str(Bucket.of(call))].fastest_first[1:] == ["sdpa", "fa2_triton"]


def test_every_shipped_file_reads():
    for path in measurements.SHIPPED_FOLDER.glob("*.json"):
        assert gpu.named(path.stem).arch == path.stem
        timings = measurements._read_shipped(path)
        assert len(timings) == len(json.loads(path.read_text())["timings"]) > 0
        assert all(timing.seconds.keys() <= BACKENDS.keys() for timing in timings)


def test_fallback_ends_at_the_host_and_never_lowers_precision(tap):
    quantised = tap("sage_triton")
    exact, coarse = (Host("own", lambda call: right_output(call).half(), quantized) for quantized in (False, True))
    assert winner("flash_ck", normal_call(host=exact)) == "comfyui"
    assert winner("flash_ck", normal_call(host=coarse)) == "sdpa"
    assert winner("sage_triton", normal_call(host=exact), full_precision=True, strict=True) == "comfyui"
    assert not quantised.calls


def test_a_broken_sdpa_takes_the_host_that_uses_it_along(tap):
    tap("sdpa", noise)
    host = Host("attention_pytorch", lambda call: noise(call.query, None), uses_sdpa=True)
    assert winner("sdpa", normal_call(host=host)) == "sdpa_math"


def test_tuned_tiles_then_the_users_config_go_ahead_of_the_shipped_ladder(device):
    backend, call = BACKENDS["fa2_triton"], normal_call(device)
    shipped, tuned, short, own = backend.tiles(call), Tile(16, 32, 1, 1), Tile(16, 64, 1, 1), Tile(16, 16, 1, 1)
    family = gpu.detect(device).family
    rows = dict.fromkeys(config.DENSE_KERNELS, (config.Row(256, (own,)),))
    path = tuned_tiles.config_path(family)
    path.parent.mkdir()
    path.write_text(config_file.dumps(config.Config(family, "measured", rows)), "utf-8-sig", newline="\r\n")
    tuned_tiles.save(device, "fa2", 64, tuned)
    tuned_tiles.save(device, "fa2", 64, short, max_keys=32)
    tuned_tiles.save(device, "fa2", 128, Tile(32, 64, 1, 1))
    assert backend.tiles(call) == (tuned, own, *shipped)
    assert backend.tiles(normal_call(device, keys=32))[0] == short
    assert backend.tiles(normal_call(device, (1, 1, 8, 32)))[0] == own

    path.write_text(path.read_text("utf-8-sig").replace("warps", "wraps"))
    assert f"{path}: fa2[1].tiles[1].wraps" in backend.why_unavailable(device)
    assert relative_error(attend(Request("fa2_triton"), call), right_output(call)) < 0.002


def test_a_hand_set_tile_keeps_the_layout_of_the_ladder(device):
    tuned_tiles.save(device, "fa2", 64, Tile(64, 64, 4, 1, transposed_v=True, max_registers=96))
    request = Request("fa2_triton", strict=True, tile=Tile(32, 32, 2, 1))
    assert winner(call=normal_call(device), **request._asdict()) == "fa2_triton"
    assert dispatch.planned(request, normal_call(device)).tile == Tile(32, 32, 2, 1, transposed_v=True)


@pytest.mark.parametrize(
    ("arch", "triton", "backend", "says"),
    [
        ("sm75", "3.6.0", "sage_triton", "Turing"),
        ("sm61", "3.6.0", "sage_triton", "older"),
        ("sm75", "3.6.0", "sage_triton_32x16", "Turing"),
        ("gfx1100", "3.6.0", "sage_triton_fp8", "FP8"),
        ("gfx1030", "3.9.0", "fa2_triton", "Triton 3.9"),
    ],
)
def test_a_card_that_cannot_run_a_kernel_says_why(arch, triton, backend, says, monkeypatch):
    monkeypatch.setattr(gpu, "_detect_index", lambda index: gpu.named(arch))
    monkeypatch.setattr(bundled._load() and sys.modules["triton"], "__version__", triton)
    assert says in BACKENDS[backend].why_unavailable(torch.device("cuda", 0))


@pytest.mark.gpu
def test_a_real_race(device, monkeypatch, tmp_path, logged):
    monkeypatch.setattr(measurements, "SHIPPED_FOLDER", tmp_path)
    call = normal_call(device, (1, 7, 2048, 64))  # With more queries, Hopper would not quantise it.
    assert relative_error(attend(Request("auto_quantized"), call), right_output(call)) < 0.05
    [timing] = measurements.raced(device).entries().values()
    assert {"sdpa", "fa2_triton", "sage_triton"} <= timing.seconds.keys()
    assert dispatch.planned(Request("auto_quantized"), call).backend.name == timing.fastest_first[0]
    assert logged() == []


def test_a_race_waits_for_another_workers_and_takes_its_result(track, monkeypatch):
    call, at_the_lock, lock = normal_call(), threading.Event(), state.locked
    store, bucket = measurements.raced(CPU), Bucket.of(call)
    field = [BACKENDS["sdpa"], BACKENDS["fa2_triton"]]

    def noting(path, timeout):
        if path.name == "racing.lock":
            at_the_lock.set()
        return lock(path, timeout)

    with ThreadPoolExecutor(1) as pool, lock(store.path.with_name("racing.lock"), 0):
        monkeypatch.setattr(state, "locked", noting)
        ranking = pool.submit(race.ranking, field, call)
        assert at_the_lock.wait(60)
        store.put(race._key(bucket, field), measurements.entry(bucket, {"sdpa": 1.0, "fa2_triton": 2.0}))
    assert ranking.result() == ["sdpa", "fa2_triton"]
    assert track.launches == ["sdpa", "fa2_triton"]  # Each was checked, and neither was timed.


@pytest.mark.parametrize("backend", ["auto", "flash_ck"])
def test_comfyuis_flash_attention_is_neither_raced_nor_fallen_back_to(backend, track):
    """It would log a warning for each call that it fails on, and its time would be SDPA's."""
    calls = []
    host = Host("attention_flash", lambda call: calls.append(call) or right_output(call).half())
    assert winner(backend, normal_call(host=host)) != "comfyui"
    assert not calls
