"""Several GPUs, as far as that goes with none: ComfyUI's real CFG Split in two threads, and stand-ins for cards."""

import dataclasses
import threading
import time
from unittest import mock

import pytest
import torch

from attention_pack.attention_backends import status
from attention_pack.attention_backends.guard import incidents
from attention_pack.attention_backends.guard.incident import WRONG, Incident
from attention_pack.attention_backends.state import stored
from attention_pack.nodes.server import routes
from attention_pack.system import gpu
from attention_pack.tools.doctor import probes, trials
from attention_pack.tools.doctor.snapshot import Trials
from attention_pack.tools.tuning import job
from attention_pack.tools.tuning.report import DONE
from sandbox.random_models import build
from sandbox.tiny_models import CALLS_PER_EVALUATION, RECIPES, sample, tiny
from support import calls
from support.hard_inputs import relative_error
from support.selecting import Selected, under_always_on, unpatched

import comfy.model_management
import comfy.multigpu

CARDS = [
    gpu.named("sm89"),
    gpu.named("sm89"),
    gpu.named("sm75"),
    dataclasses.replace(gpu.named("sm86"), integrated=True),
]


@pytest.fixture
def split(monkeypatch):
    """What the MultiGPU CFG Split node does. The second device is another name for the first."""
    first = comfy.model_management.get_torch_device()
    devices = [first, torch.device("cuda") if first.type == "cuda" else torch.device("cpu", 1)]
    monkeypatch.setattr(comfy.model_management, "get_all_torch_devices", lambda exclude_current=False: devices)
    monkeypatch.setattr(comfy.model_management, "set_torch_device", lambda device: None)

    def split(model):
        model = model.clone()
        model.cached_patcher_init = lambda: build(RECIPES["flux"], torch.float16).model, ()
        return comfy.multigpu.create_multigpu_deepclones(model, 2)

    return split


@pytest.mark.slow
@pytest.mark.parametrize("way", ["selector first", "split first", "always on"])
def test_cfg_split_runs_both_halves_on_the_backend(split, way, monkeypatch):
    threads, built, reports = set(), tiny("flux"), []
    calls.Tap(monkeypatch, "sdpa_math", lambda out, tile: threads.add(threading.get_ident()) or out)
    if way == "always on":
        with under_always_on("sdpa_math", reports):
            latent = sample(built, split(built.model))
    else:
        selected = Selected(split(built.model) if way == "split first" else built.model, "sdpa_math")
        latent = sample(built, selected.model if way == "split first" else split(selected.model))
        reports = selected.reports
    assert relative_error(latent, unpatched("flux")) < 0.01
    assert reports[-1]["calls"] == {"sdpa_math": 2 * 2 * CALLS_PER_EVALUATION["flux"]}
    assert len(threads - {threading.get_ident()}) == 2


@pytest.mark.slow
def test_nan_in_one_half_is_mended(split, monkeypatch):
    victim, spoiled = [], []

    def in_one_thread(out, tile):
        victim[:] = victim or [threading.get_ident()]
        if len(tap.calls) > 2 * CALLS_PER_EVALUATION["flux"] and threading.get_ident() == victim[0]:
            spoiled.append(out.fill_(torch.nan))
        return out

    tap, selected = calls.Tap(monkeypatch, "sdpa_flash", in_one_thread), Selected(tiny("flux").model, "sdpa_flash")
    assert relative_error(sample(tiny("flux"), split(selected.model)), unpatched("flux")) < 0.01
    assert spoiled


@pytest.fixture
def cards(monkeypatch):
    """Two like cards, an unlike one with an incident, and an integrated GPU."""
    monkeypatch.setattr(torch.cuda, "device_count", lambda: len(CARDS))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(gpu, "_detect_index", CARDS.__getitem__)
    monkeypatch.setattr(status, "availability", lambda device: [])
    for module in (routes, stored):
        monkeypatch.setattr(module, "fingerprint", lambda device: {"arch": gpu.detect(device).arch})
    devices = [torch.device("cuda", index) for index in range(len(CARDS))]
    monkeypatch.setattr(comfy.model_management, "get_torch_device", lambda: devices[0])
    incidents.record(devices[2], Incident("sdpa_flash", WRONG, "returned zeros", ""))
    return devices


def test_the_status_and_the_doctor_tell_of_each_cards_own_incidents(cards):
    first = routes.machine_status()
    assert [each["device"] for each in first["other_gpus"]] == ["cuda:1", "cuda:2", "cuda:3"]
    assert [len(each["set_aside"]) for each in (first, *first["other_gpus"])] == [0, 0, 1, 0]
    assert probes.list_set_aside() == {"sdpa_flash": f"{WRONG} on cuda:2"}


def test_the_tuner_takes_each_kind_of_card_in_turn(cards, monkeypatch):
    seen = []

    def run(tuner):
        seen.append((tuner.options.device, job.status()["state"]))
        tuner.report.state = DONE
        return tuner.report

    monkeypatch.setattr(job.Tuner, "run", run)
    monkeypatch.setattr(job, "_tuners", [])
    job.start(*cards)
    while job.status()["state"] == "running":
        time.sleep(0.01)
    assert seen == [("cuda:0", "running"), ("cuda:2", "running")]


def test_the_doctor_tries_the_backends_on_each_kind_of_card(tmp_path):
    class Answers(trials.Runner):
        def call(self, worker, step, function, index=0, **_):
            if function.endswith(":marker_prefix"):
                return str(tmp_path / "worker")
            answers = {"backends": ["sdpa"], "backends set aside": {}}
            return answers.get(step, {"status": "failed" if index else "works"})

    found = trials.try_backends(mock.Mock(rocm=False), Trials(gpus=tuple(CARDS)), Answers())
    assert [(proof.name, proof.works) for proof in found.proofs] == [("sdpa", True), ("sdpa on cuda:2", False)]
