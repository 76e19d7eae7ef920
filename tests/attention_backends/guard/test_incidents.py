"""What is set aside lasts, comes back, and includes what took the process down."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from attention_pack import attention, kernels
from attention_pack.attention_backends import dispatch, status
from attention_pack.attention_backends.auto import measurements
from attention_pack.attention_backends.guard import incidents
from attention_pack.attention_backends.guard.guarded_run import GuardedRun
from attention_pack.attention_backends.plan import Request
from attention_pack.attention_backends.registry import BACKENDS
from attention_pack.attention_backends.state import stored, tuned_tiles
from attention_pack.kernels.configs.tile import Tile
from attention_pack.system import fingerprint
from attention_pack.system.errors import UserError
from attention_pack.system.gpu import named
from sandbox.locations import ROOT
from support.calls import normal_call, raises, right_output, zeros
from support.deaths import dying_in
from support.full_disk import files_in, full_disk
from support.hard_inputs import relative_error

CPU = torch.device("cpu")
HANG_IN_FIRST_LAUNCH = f"""
import runpy, sys, torch
runpy.run_path({str(ROOT / "__main__.py")!r})["load_package"]()
from attention_pack import attention
from attention_pack.attention_backends.registry import BACKENDS
BACKENDS["sdpa_flash"].run = lambda *_: (print("launching", flush=True), sys.stdin.read())
attention(*torch.ones(3, 1, 1, 8, 8), backend="sdpa_flash")
"""


def ran(backend="sdpa_flash", **request):
    """Who took the call, and what the user was told."""
    call, said = normal_call(), []
    run = GuardedRun(lambda message, backend: said.append(message))
    out = run.evaluate(lambda: dispatch.attend(Request(backend, **request), call), CPU)
    assert relative_error(out, right_output(call)) < 0.002
    [name] = run.calls
    return name, said


@pytest.mark.slow
def test_two_deaths_in_a_launch_are_a_crash_and_a_live_process_is_not(pack_home):
    for _ in range(2):
        with subprocess.Popen([sys.executable, "-c", HANG_IN_FIRST_LAUNCH], stdin=-1, stdout=-1, text=True) as other:
            try:
                assert other.stdout.readline() == "launching\n"
                assert ran() == ("sdpa_flash", [])
            finally:
                other.kill()
    status.forget()
    assert status.set_aside(CPU)[0]["cause"] == "crashed"  # The panel asks first, which must not swallow the message.
    name, [message] = ran()
    assert name == "sdpa"
    assert message.startswith("sdpa_flash")
    assert "crash" in message
    status.forget()
    assert ran() == ("sdpa", [])
    assert not list(pack_home.glob("*/launching/*"))


def test_one_death_earns_a_second_try_and_coming_through_clears_it(tap):
    launches = tap("sdpa_flash")
    for _ in range(3):
        with dying_in(incidents.marker_folder(CPU)) as launches.fault:
            ran()
        launches.fault = None
        status.forget()
        assert ran() == ("sdpa_flash", [])
        status.forget()
    assert not list(incidents.marker_folder(CPU).iterdir())


def test_asking_changes_nothing(tap, pack_home):
    launches = tap("sdpa_flash")
    for _ in range(2):
        with dying_in(incidents.marker_folder(CPU)) as launches.fault:
            ran()
    before = files_in(pack_home)
    assert [incident.cause for incident in incidents.standing(CPU)] == ["crashed"]
    assert status.set_aside(CPU)[0]["whole"]
    assert files_in(pack_home) == before
    assert status.restore(CPU, for_good=True) == 1
    assert incidents.standing(CPU) == []


def test_on_a_full_disk_a_first_launch_leaves_nothing(pack_home):
    with full_disk():
        assert ran() == ("sdpa_flash", [])
    assert not [path for path in pack_home.rglob("*") if path.is_file()]


def test_a_crash_with_a_hand_set_tile_costs_only_that_tile(device, tap):
    request, call = Request("fa2_triton", tile=Tile(16, 16, 1, 1)), normal_call(device)
    launches = tap("fa2_triton")
    for _ in range(2):
        with dying_in(incidents.marker_folder(device)) as launches.fault:
            dispatch.attend(request, call)
    launches.fault = None
    dispatch.attend(request, call)
    assert launches.tiles == [request.tile, request.tile, BACKENDS["fa2_triton"].tiles(call)[0]]


@pytest.mark.parametrize("text", ["", "[]", '{"note": 5}', '{"note": {"backend": "gone"}}'])
def test_a_damaged_marker_is_dropped(text):
    path = incidents.marker_folder(CPU) / "left.json"
    path.parent.mkdir(parents=True)
    path.write_text(text)
    assert ran() == ("sdpa_flash", [])
    assert not path.exists()


@pytest.mark.parametrize("event", ["request", "driver", "torch", "triton", "kernels", "package"])
def test_a_backend_set_aside_comes_back(event, tap, monkeypatch):
    launches = tap("sdpa_flash", zeros)
    assert ran()[0] == "sdpa"
    launches.fault = None
    status.forget()
    assert ran() == ("sdpa", [])
    if event == "request":
        assert status.restore(CPU, "sdpa") == 0
        assert status.restore(CPU, "sdpa_flash") == 1
    else:
        updates = {
            "driver": lambda: monkeypatch.setattr(fingerprint, "driver_version", lambda gpu: "new"),
            "torch": lambda: monkeypatch.setattr(torch, "__version__", "9.0"),
            "triton": lambda: monkeypatch.setattr(fingerprint, "_triton_version", lambda: "9.0"),
            "kernels": lambda: monkeypatch.setattr(kernels, "KERNEL_VERSION", -1),
            "package": lambda: monkeypatch.setitem(vars(BACKENDS["sdpa_flash"]), "build", lambda: "9.0"),
        }
        updates[event]()
        status.forget()
    assert ran() == ("sdpa_flash", [])
    assert status.set_aside(CPU) == []


def test_an_error_holds_for_one_kind_of_call_until_a_restart(tap):
    launches = tap("sdpa_flash", raises)
    assert ran()[0] == "sdpa"
    launches.fault = None
    assert ran() == ("sdpa", [])
    attention(*normal_call(shape=(1, 1, 8, 32))[:3], backend="sdpa_flash", strict=True)
    status.forget()
    assert ran() == ("sdpa_flash", [])


def test_a_later_run_says_why_it_falls_back(tap):
    tap("sdpa_flash", zeros)
    ran()
    run = GuardedRun()
    run.evaluate(lambda: dispatch.attend(Request("sdpa_flash"), normal_call()), CPU)
    [note] = run.notes
    assert "set aside, since it returned zeros" in note
    assert "--restore sdpa_flash" in note


def test_restoring_an_unknown_name_is_an_error():
    with pytest.raises(UserError, match="no backend"):
        status.restore(CPU, "flash")


def test_a_folder_that_cannot_be_written_costs_only_the_caching(tap, tmp_path, monkeypatch, logged):
    (tmp_path / "a file").touch()  # Permissions would not stop root.
    monkeypatch.setenv("ATTENTION_PACK_HOME", str(tmp_path / "a file" / "home"))
    launches = tap("sdpa_flash", zeros)
    assert [ran()[0], ran()[0], ran("auto")[0]] == ["sdpa"] * 3
    assert len(launches.calls) == 3  # the call, a plain one like it, and one of another kind
    assert sum("cannot write" in line for line in logged()) == 1


def test_version_1_files_still_read(logged):
    shutil.copytree(Path(__file__).with_name("state_v1"), stored.of(CPU).folder)
    _, [message] = ran("sdpa_efficient")
    assert "sdpa_efficient was starting" in message
    assert {row["backend"] for row in status.set_aside(CPU)} == {"sdpa_flash", "sdpa_efficient"}
    assert [row.tile for row in tuned_tiles.saved(CPU).values()] == [Tile(64, 32, 4, 1, waves_per_eu=2)]
    for store in (measurements.tuned(CPU), measurements.raced(CPU)):
        assert [timing.fastest_first for timing in store.entries().values()] == [["fa2_triton", "sdpa"]]
    assert not [line for line in logged() if "damaged" in line]


@pytest.mark.parametrize(("arch", "version"), [("gfx1100", 1), ("sm89", 2), ("sm90", 2)])
def test_only_families_whose_kernels_changed_leave_what_the_first_release_learnt(monkeypatch, arch, version):
    monkeypatch.setattr(stored, "detect", lambda device: named(arch))
    assert stored.StoredState(CPU).about["kernels"] == version
