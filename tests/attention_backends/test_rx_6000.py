"""INT8 kernels are reported to freeze gfx10xx, so there they run only by name, and one death is enough."""

import pytest
import torch

from attention_pack import attention
from attention_pack.attention_backends import backend, registry, status
from attention_pack.attention_backends.guard import incidents, markers
from attention_pack.attention_backends.registry import BACKENDS
from attention_pack.system import gpu, tritons
from attention_pack.tools.benchmark.measure import measure
from attention_pack.tools.harness.lineup import parse_backends
from attention_pack.tools.harness.shapes import parse_shapes
from attention_pack.tools.tuning.tuner import Options, Tuner
from support.calls import normal_call
from support.deaths import dying_in
from support.planted_faults import plant_fixture  # noqa: F401

CPU = torch.device("cpu")
SHAPES = parse_shapes(["1x1x16x16x32"])


def quantised(names):
    return {name for name in names if BACKENDS[name].precision != "full"}


@pytest.fixture
def _rx_6000(monkeypatch):
    """Here and in the child processes."""
    monkeypatch.setattr(tritons, "at_risk_from_int8", lambda gpu: True)
    monkeypatch.setattr(tritons, "is_stable", lambda gpu, version: False)
    monkeypatch.setenv("PLANTED_RX_6000", "1")


@pytest.mark.parametrize(
    ("arch", "private", "installed", "allowed"),
    [
        ("gfx1030", None, "3.7.0", set()),
        ("gfx1012", "3.8.0", "3.7.0", set()),
        ("gfx1030", "3.6.0", "3.7.0", {"sage_triton"}),
        ("gfx1030", None, "3.6.0", {"sage_triton", "sageattention"}),
        ("gfx1100", None, "3.7.0", {"sage_triton", "sageattention"}),
    ],
)
def test_auto_quantized_goes_by_the_triton_that_would_compile(arch, private, installed, allowed, monkeypatch):
    monkeypatch.setattr(backend, "detect", lambda device: gpu.named(arch))
    monkeypatch.setattr(tritons, "private", lambda: private and tritons.Triton(private, None, True))
    monkeypatch.setattr(tritons, "installed", lambda: tritons.Triton(installed, None))
    for each in BACKENDS.values():
        monkeypatch.setitem(vars(each), "competes", lambda device: True)
    field = quantised(each.name for each in registry.contenders(CPU, quantized=True))
    assert field & {"sage_triton", "sageattention"} == allowed
    assert bool(field) == bool(allowed)


@pytest.mark.usefixtures("_rx_6000")
def test_only_its_name_launches_it(device, tap, monkeypatch):
    monkeypatch.setitem(vars(BACKENDS["sage_triton"]), "competes", lambda device: True)
    launches, call = tap("sage_triton"), normal_call(device)
    attention(*call.tensors, backend="auto_quantized")
    assert not launches.calls
    attention(*call.tensors, backend="sage_triton", strict=True)
    assert launches.calls


@pytest.mark.usefixtures("_rx_6000")
def test_one_death_in_a_first_launch_is_enough(tap, logged):
    launches = tap("sdpa_flash")
    with dying_in(incidents.marker_folder(CPU)) as launches.fault:
        attention(*normal_call().tensors, backend="sdpa_flash")
    status.forget()
    attention(*normal_call().tensors, backend="sdpa_flash")
    assert len(launches.calls) == 1
    assert "once is enough" in logged()[0]


@pytest.mark.slow
@pytest.mark.usefixtures("_rx_6000")
def test_the_benchmarks_all_names_none(plant):
    launches = plant({})
    report = measure(SHAPES, parse_backends(["all, sage_triton_32x16"]), 0.01, device="cpu")
    assert quantised(launch.backend for launch in launches()) == {"sage_triton_32x16"}
    assert "only if you name it" in report.unavailable["sage_triton"]


@pytest.mark.slow
@pytest.mark.usefixtures("_rx_6000")
def test_the_tuner_needs_the_name_and_a_reset_in_its_child_is_remembered(plant, monkeypatch):
    def tune(named):
        """Until its first launch, which hangs."""
        launches = plant({"sage_triton": "hangs"})
        tuner = Tuner(Options(SHAPES, ["sage"], device="cpu", named=named), lambda *_: launches() and tuner.cancel())
        return " ".join(tuner.run().notes), quantised(launch.backend for launch in launches())

    notes, launched = tune([])
    assert ("sage_triton was not tuned" in notes, launched) == (True, set())
    assert tune(["sage_triton"])[1] == {"sage_triton"}
    assert not status.set_aside(CPU)  # Cancel is no death.
    monkeypatch.setattr(markers, "forgive", lambda prefix: None)  # After a reset, no parent is there to tidy up.
    tune(["sage_triton"])
    assert [row["backend"] for row in status.set_aside(CPU)] == ["sage_triton"]
    assert "once is enough" in tune([])[0]
