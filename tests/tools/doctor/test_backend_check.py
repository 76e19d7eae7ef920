from types import SimpleNamespace

import pytest
import torch

from attention_pack.attention_backends import backend
from attention_pack.attention_backends.adapters.bases import turned_off
from attention_pack.attention_backends.guard import incidents
from attention_pack.attention_backends.registry import BACKENDS
from attention_pack.kernels import composable
from attention_pack.kernels.composable.code_objects import variant_name
from attention_pack.system import tritons
from attention_pack.system.gpu import named
from attention_pack.tools.doctor import backend_check


@pytest.mark.parametrize("kind", backend_check.LENGTHS)
def test_no_backend_refuses_the_doctors_call(kind, monkeypatch):
    monkeypatch.setitem(backend_check.LENGTHS, "cpu", backend_check.LENGTHS[kind])
    call = backend_check.trial_call(torch.device("cpu"))
    built = {variant_name(dtype, size): [] for dtype in composable.DTYPES for size in composable.HEAD_SIZES}
    monkeypatch.setitem(BACKENDS["flash_ck"]._kernels._found, call.query.device, SimpleNamespace(by_variant=built))
    asked = {name: backend for name, backend in BACKENDS.items() if name != "xformers"}  # It asks its own package.
    assert {name: reasons for name, backend in asked.items() if (reasons := backend.refusals(call))} == {}


@pytest.mark.parametrize(
    ("arch", "private", "crashed", "tried"),
    [
        ("gfx1030", "3.8.0", False, {"fa2_triton"}),
        ("gfx1030", "3.6.0", False, {"fa2_triton", "sage_triton", "sparse_triton"}),
        ("gfx1030", "3.6.0", True, {"fa2_triton"}),
        ("gfx1100", "3.8.0", True, {"fa2_triton", "sage_triton", "sparse_triton", "sageattention"}),
    ],
)
def test_int8_is_tried_only_where_it_is_not_known_to_freeze_the_machine(arch, private, crashed, tried, monkeypatch):
    launched = set()
    crash = {"backend": "sage_triton", "cause": "crashed", "message": "sage_triton was starting"}
    for module in (backend_check, backend):
        monkeypatch.setattr(module, "detect", lambda device: named(arch))
    monkeypatch.setattr(backend_check, "require_support", lambda *_: None)
    monkeypatch.setattr(backend_check, "_launch", lambda name, call: launched.add(name))
    monkeypatch.setattr(backend_check.status, "set_aside", lambda device: [crash] * crashed)
    monkeypatch.setattr(tritons, "installed", lambda: tritons.Triton("3.7.1", None))
    monkeypatch.setattr(tritons, "private", lambda: tritons.Triton(private, None, private=True))
    proofs = {
        name: backend_check.prove(name) for name in ("fa2_triton", "sage_triton", "sparse_triton", "sageattention")
    }
    assert launched == tried
    assert all(proof["detail"].startswith("not tried") for name, proof in proofs.items() if name not in tried)


def test_a_trial_is_marked_while_it_runs_on_a_card_that_may_freeze(monkeypatch):
    notes = []
    monkeypatch.setattr(incidents, "deaths_of_a_crash", lambda device: 1)

    def run(self, call, *_):
        notes.extend(path.read_text() for path in incidents.marker_folder(call.query.device).glob("*.json"))
        return call.query

    monkeypatch.setattr(type(BACKENDS["sage_triton"]), "run", run)
    backend_check.prove("sage_triton")
    assert ["sage_triton" in note for note in notes] == [True]


def test_a_package_that_comfyui_turned_off_is_not_imported(monkeypatch):
    monkeypatch.setattr(turned_off, "_inherited", set())
    monkeypatch.setattr(type(BACKENDS["xformers"]), "why_unavailable", lambda *_: pytest.fail("it imports"))
    assert "--disable-xformers" in backend_check.prove("xformers", off=["xformers"])["detail"]
