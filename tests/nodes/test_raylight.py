"""The Raylight node on ComfyUI's real Wan, with stand-ins for Raylight, Ray and xDiT."""

import functools
import sys

import pytest
import torch

from attention_pack.attention_backends import dispatch
from attention_pack.nodes import AttentionPackExtension
from attention_pack.nodes.raylight import AttentionPackRaylightSelector
from sandbox.coroutines import run_in_thread
from sandbox.tiny_models import sample, tiny
from support import calls, raylight
from support.hard_inputs import relative_error
from support.selecting import unpatched

import comfy.ldm.wan.model
import folder_paths


@pytest.fixture
def run(monkeypatch, caplog):
    """Samples in a worker. Returns the error against ComfyUI's own attention."""
    expected = unpatched("wan")
    for name, module in raylight.modules(raylight).items():
        monkeypatch.setitem(sys.modules, name, module)
    monkeypatch.setattr(torch.distributed, "get_world_size", lambda group: group)
    caplog.set_level("INFO")

    def run(backend, ring_degree=1, **inputs):
        actors = {"workers": [raylight.Actor(tiny("wan").model)]}
        for name in ("sdpa", backend):  # The later choice replaces the earlier.
            assert AttentionPackRaylightSelector.execute(actors, name, **inputs).result == (actors,)
        if ring_degree:
            attention = functools.partial(raylight.attention, ring_degree)
            monkeypatch.setattr(comfy.ldm.wan.model, "optimized_attention", attention)
        return relative_error(sample(tiny("wan"), actors["workers"][0].model), expected)

    return run


@pytest.mark.parametrize("ring_degree", [1, 2])
def test_the_workers_calls_run_on_the_backend(run, ring_degree, caplog):
    assert run("sdpa_math", ring_degree) < 0.01
    assert caplog.text.count("worker's calls") == 1
    assert "worker's calls: sdpa_math" in caplog.text


@pytest.mark.slow
def test_sparse_attention_keeps_its_first_step_dense(run, monkeypatch, caplog):
    dense, sparse = calls.Tap(monkeypatch, "sage_triton"), []
    monkeypatch.setattr(dispatch, "attend", functools.partial(_noting, dispatch.attend, sparse))
    assert run("sparse_triton", density=1.0) < 0.05
    assert sparse == ["sage_triton"] * len(dense.calls) + ["sparse_triton"] * len(dense.calls)
    assert "computed 100% of the attention exactly" in caplog.text
    assert "The first step ran dense." in caplog.text


def _noting(attend, names, request, call):
    names.append(request.backend)
    return attend(request, call)


@pytest.mark.parametrize("error", [RuntimeError("planted"), torch.OutOfMemoryError("out of memory")])
def test_a_fault_does_not_stop_the_worker(run, error, monkeypatch):
    def fault(out, tile):
        raise error

    tap = calls.Tap(monkeypatch, "sdpa_flash", fault)
    assert run("sdpa_flash") < 0.01
    assert tap.calls


def test_a_run_that_passes_the_hook_by_is_reported(run, caplog):
    run("sdpa_math", ring_degree=0)
    assert "no call came through Raylight's hook" in caplog.text


@pytest.mark.parametrize(("folder", "shown"), [("raylight", True), ("raylight.disabled", False)])
def test_the_node_is_there_only_with_raylight(folder, shown, tmp_path, monkeypatch):
    (tmp_path / folder / "src" / "raylight").mkdir(parents=True)
    monkeypatch.setitem(folder_paths.folder_names_and_paths, "custom_nodes", ([str(tmp_path)], set()))
    assert (AttentionPackRaylightSelector in run_in_thread(AttentionPackExtension().get_node_list())) == shown
    assert AttentionPackRaylightSelector.RETURN_TYPES == ["RAY_ACTORS"]
