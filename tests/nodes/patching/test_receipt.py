"""The receipt, on a clock that only the test moves."""

import types

import pytest
import torch
import torch.nn.functional as F

from attention_pack.attention_backends.calls import timer
from attention_pack.attention_backends.registry import BACKENDS
from attention_pack.nodes.patching.forward_pass import evaluation
from attention_pack.nodes.patching.models import always_on
from attention_pack.nodes.patching.timing import baseline, clock, receipt
from attention_pack.system import activity
from sandbox.tiny_models import sample, tiny
from support.selecting import under_always_on

from comfy.ldm.flux import math as flux_math
from comfy.ldm.modules import attention

STEPS = 40
CALLS = 2 * STEPS
pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="A GPU keeps its own time.")


@pytest.fixture
def now(monkeypatch):
    """A call takes 1 s on sdpa_math and 3 s on ComfyUI's attention, and the rest of a step 6 s."""
    time = types.SimpleNamespace(seconds=0.0, comfyui_calls=0)

    def taking(seconds, run):
        def slow(*args, **options):
            time.seconds += seconds
            time.comfyui_calls += seconds == 3
            return run(*args, **options)

        return slow

    time.taking = taking
    for module in (clock, timer, activity):
        monkeypatch.setattr(module, "perf_counter", lambda: time.seconds)
    monkeypatch.setattr(BACKENDS["sdpa_math"], "run", taking(1, BACKENDS["sdpa_math"].run))
    monkeypatch.setattr(
        attention, "efficient_dot_product_attention", taking(3, attention.efficient_dot_product_attention)
    )
    last_layer = tiny("flux").model.model.diffusion_model.final_layer
    monkeypatch.setattr(last_layer, "forward", taking(6, last_layer.forward))
    monkeypatch.setattr(receipt, "BASELINE", baseline.Baseline())
    return time


def receipt_of_a_run():
    reports = []
    with under_always_on("sdpa_math", reports):
        sample(tiny("flux"), steps=STEPS)
    return reports[0]["receipt"]


def test_it_gives_attentions_time_and_share_and_compares_once_the_runs_have_paid_for_that(now, caplog):
    with caplog.at_level("INFO"):
        first = receipt_of_a_run()
    assert (first["attention_seconds"], first["seconds"]) == (CALLS, pytest.approx(8 * STEPS, abs=3))
    assert (first["comfyui_seconds"], now.comfyui_calls) == (None, 0)
    assert "Attention Pack: Attention took 80.0 s, 25% of sampling" in caplog.text

    now.seconds += 4000
    receipt.BASELINE.earn(4000)  # as other runs would
    second, third = receipt_of_a_run(), receipt_of_a_run()
    assert second["comfyui_seconds"] == third["comfyui_seconds"] == 3 * CALLS
    assert "ComfyUI's own would have taken about 240 s." in second["text"]
    assert 0 < now.seconds - 4000 - 3 * 8 * STEPS < baseline.TIME_SHARE * now.seconds


@pytest.mark.parametrize(("extra", "expected"), [(0, 7), (1.125, 7), (2.125, 7.125), (4, 7)])
def test_a_wait_for_python_counts_on_both_sides_so_only_a_slower_backend_is_called_slower(
    now, monkeypatch, extra, expected
):
    """Each call of the run waits 4 s, and the backend takes `extra` longer. Within a tenth of ComfyUI's is a tie."""
    monkeypatch.setattr(evaluation, "attend", now.taking(4, evaluation.attend))
    monkeypatch.setattr(BACKENDS["sdpa_math"], "run", now.taking(extra, BACKENDS["sdpa_math"].run))
    receipt.BASELINE.earn(1e9)
    found = receipt_of_a_run()
    assert (found["attention_seconds"], found["comfyui_seconds"]) == ((5 + extra) * CALLS, expected * CALLS)


def test_always_on_does_not_take_the_calls_that_time_comfyuis_attention(now, monkeypatch):
    pytorch = now.taking(3, F.scaled_dot_product_attention)
    monkeypatch.setattr(F, "scaled_dot_product_attention", pytorch)
    monkeypatch.setattr(flux_math, "optimized_attention", attention.attention_pytorch)
    receipt.BASELINE.earn(1e9)
    reports = []
    with under_always_on("sdpa_math", reports), torch.inference_mode(), always_on.around_node("KSampler", "sdpa_math"):
        sample(tiny("flux"), steps=2)
    assert [(report["part"], report["receipt"]["comfyui_seconds"]) for report in reports] == [("model", 3 * 4)]


@pytest.mark.parametrize(("pauses", "expected"), [([50, 0, 0, 9], 3 * CALLS), ([3**n for n in range(12)], None)])
def test_a_pause_while_comfyuis_attention_is_timed_is_not_taken_for_its_time(now, monkeypatch, pauses, expected):
    run, waiting = attention.efficient_dot_product_attention, iter(pauses)

    def pausing(*args, **options):
        now.seconds += next(waiting, 0)
        return run(*args, **options)

    monkeypatch.setattr(attention, "efficient_dot_product_attention", pausing)
    receipt.BASELINE.earn(1e9)
    assert receipt_of_a_run()["comfyui_seconds"] == expected
    assert receipt_of_a_run()["comfyui_seconds"] == 3 * CALLS


def test_few_small_calls_are_timed(now, monkeypatch):
    marks = []
    monkeypatch.setattr(clock, "timer_mark", lambda _: marks.append(now.seconds) or now.seconds)
    assert receipt_of_a_run()["attention_seconds"] == CALLS
    assert len(marks) == 4


def test_a_compile_in_mid_run_is_told_apart(now, monkeypatch):
    run, launches = BACKENDS["sdpa_math"].run, []

    def compiling_once(*args):
        launches.append(True)
        if len(launches) == 9:
            with activity.announced("Compiling."):
                now.seconds += 60
        return run(*args)

    monkeypatch.setattr(BACKENDS["sdpa_math"], "run", compiling_once)
    monkeypatch.setattr(clock, "LARGE_QUERY", 0)
    found = receipt_of_a_run()
    assert (found["attention_seconds"], found["seconds"]) == (CALLS, pytest.approx(8 * STEPS, abs=3))
    assert "Compiling and racing took 60.0 s more" in found["text"]


def test_samplers_add_up_and_offloading_is_named_where_attention_is_minor():
    parts = [receipt.Receipt("sampling", 50, 5, 8, 0, offloaded).as_dict() for offloaded in (0.4, 0)]
    assert str(receipt.added_up(parts)) == (
        "Attention took 10.0 s, 10% of sampling (100 s). ComfyUI's own would have taken about 16.0 s. "
        "40% of the model did not fit on the GPU: a smaller file of it may gain more than any backend."
    )
