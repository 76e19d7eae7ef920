"""ComfyUI's memory estimate, its tensor containers and its allocation graph."""

import itertools
import sys
import types

import pytest
import torch

from attention_pack.attention_backends.registry import BACKENDS
from attention_pack.nodes.patching.forward_pass import head_groups
from attention_pack.nodes.patching.forward_pass.evaluation import MODEL, Evaluation
from attention_pack.nodes.patching.forward_pass.selection import Choice, Selection
from attention_pack.nodes.patching.interception.override import make_override
from attention_pack.nodes.patching.models.report import Tally
from sandbox.faults import FAULTS, misbehaving
from sandbox.prompts import relative_error
from sandbox.tiny_models import sample, tiny
from support.memory import peak_bytes
from support.selecting import Selected, unpatched

import comfy.model_management
from comfy.ldm.modules import attention
from comfy.patcher_extension import WrappersMP

TOKENS, HEADS, SIZE = 96, 16, 64
CLOSE = 5e-3


class Container:
    """ComfyUI's, which comes with 0.33."""

    def __init__(self, tensor):
        self.tensor = tensor

    def peek(self):
        return self.tensor

    def take(self):
        tensor, self.tensor = self.tensor, None
        return tensor


Container = getattr(attention, "AttentionTensorContainer", Container)


def test_the_estimate_is_that_of_fused_attention_only_while_every_step_is_covered(monkeypatch):
    def asked_for(**options):
        asked.clear()
        Selected(built.model, "sdpa", **options).sample(built) if options else sample(built)
        return asked[0]

    built, asked, load = tiny("wan"), [], comfy.model_management.load_models_gpu
    spy = lambda models, **sizes: (asked.append(sizes["memory_required"]), load(models, **sizes))  # noqa: E731
    monkeypatch.setattr(comfy.model_management, "load_models_gpu", spy)
    monkeypatch.setattr(comfy.model_management, "pytorch_attention_flash_attention", lambda: True)
    fused = asked_for()
    monkeypatch.setattr(comfy.model_management, "pytorch_attention_flash_attention", lambda: False)
    assert asked_for(start_step=0) == asked_for(end_step=2) == fused
    assert asked_for(start_step=1) == asked_for() == pytest.approx(7.5 * fused)


@pytest.fixture
def every_call_is_large(monkeypatch):
    monkeypatch.setattr(head_groups, "LEAST_BYTES", 0)


def projections(layout, device, key_heads=HEADS):
    torch.manual_seed(0)
    if layout == "fused":
        return list(torch.randn(1, TOKENS, 3 * HEADS * SIZE, device=device).half().chunk(3, -1))
    tensors = [torch.randn(1, TOKENS, heads * SIZE, device=device).half() for heads in (HEADS, key_heads, key_heads)]
    return [tensors[0]] * 3 if layout == "one tensor" else tensors


def contained_call(backend, containers, device, **options):
    """Under the guard, as in a step. Returns the output and the tally."""
    selection = Selection(backend)
    evaluation, tally, override = Evaluation(selection), Tally(Choice(selection)), make_override(Evaluation())
    with evaluation.as_current():
        out = tally.guarded(MODEL, lambda: override.container_function(*containers(), HEADS, **options), device)
    tally.add(evaluation)
    return out, tally


@pytest.mark.usefixtures("every_call_is_large")
@pytest.mark.parametrize(
    ("layout", "key_heads"), [("apart", HEADS), ("apart", 2), ("fused", HEADS), ("one tensor", HEADS)]
)
def test_containers_give_the_same_result_as_one_call(layout, key_heads, device):
    mask = torch.randn(1, HEADS, 1, TOKENS, device=device).half()
    options = {"mask": mask, "enable_gqa": True}
    expected = attention.attention_pytorch(*projections(layout, device, key_heads), HEADS, **options)
    out, tally = contained_call(
        "sdpa", lambda: [*map(Container, projections(layout, device, key_heads))], device, **options
    )
    assert tally.calls == {"sdpa": 1}
    assert out.untyped_storage().nbytes() == out.nbytes
    assert relative_error(out, expected) < CLOSE


@pytest.mark.usefixtures("every_call_is_large")
def test_a_call_that_is_handed_over_in_groups_counts_once(device, monkeypatch):
    monkeypatch.setattr(BACKENDS["sdpa_math"], "hands_over", lambda call: ("sdpa", "runs every call elsewhere"))
    _, tally = contained_call("sdpa_math", lambda: [*map(Container, projections("apart", device))], device)
    assert tally.calls == tally.handed_over == {"sdpa": 1}


@pytest.mark.usefixtures("every_call_is_large")
@pytest.mark.parametrize("mode", [torch.inference_mode, torch.no_grad])
@pytest.mark.parametrize("keep", [lambda query: query, lambda query: query[0, 1:]])
def test_a_query_that_the_model_still_holds_is_not_overwritten(mode, keep, device):
    with mode():
        tensors = projections("apart", device)
        kept = keep(tensors[0])
        before, containers = kept.clone(), [Container(tensors.pop(0)) for _ in range(3)]
        contained_call("sdpa", lambda: containers, device)
    assert torch.equal(kept, before)


@pytest.mark.usefixtures("every_call_is_large")
@pytest.mark.parametrize("mode", [torch.inference_mode, torch.no_grad])
def test_a_backend_that_copies_its_inputs_peaks_under_four_times_q(mode, device, monkeypatch):
    def with_copies(call, *rest):
        """As much as INT8 takes on a Radeon: half of Q for K, and all of V."""
        copies = call.key.half(), call.value.clone()  # noqa: F841
        return call.query.clone()  # Right, since all inputs are ones.

    def peak():
        containers = [Container(torch.ones(1, 8 * TOKENS, HEADS * SIZE, device=device)) for _ in range(3)]
        return 3 + peak_bytes(lambda: contained_call("sdpa", lambda: containers, device), device) / size

    size = 8 * TOKENS * HEADS * SIZE * 4
    monkeypatch.setattr(BACKENDS["sdpa"], "run", with_copies)
    with mode():
        assert max(peak(), peak()) < 4
        monkeypatch.setattr(head_groups, "LEAST_BYTES", size + 1)
        assert peak() > 5


@pytest.mark.usefixtures("every_call_is_large")
def test_the_guard_still_checks_groups_that_overwrite_their_queries(device, monkeypatch):
    def containers():
        return [*map(Container, projections("apart", device))]

    expected, _ = contained_call("sdpa", containers, device)
    healthy = BACKENDS["sdpa"].run
    monkeypatch.setattr(BACKENDS["sdpa"], "run", lambda *args: FAULTS["noise"](healthy(*args)))
    out, tally = contained_call("sdpa", containers, device)
    assert (tally.calls.total(), tally.calls["sdpa"]) == (1, 0)
    assert relative_error(out, expected) < CLOSE


def test_a_query_is_overwritten_only_where_no_element_of_it_is_another_ones():
    def places(tensor):
        return torch.arange(4096).as_strided(tensor.shape, tensor.stride(), tensor.storage_offset()).flatten().tolist()

    allowed = 0
    for strides, start, offset in itertools.product(
        itertools.product((0, 1, 2, 4, 6, 12), repeat=3), (0, 3), range(13)
    ):
        query = torch.empty(4096).as_strided((1, 2, 2, 2), (0, *strides), start).detach()
        key = query.as_strided(query.shape, query.stride(), offset).detach()
        if head_groups.may_overwrite(query, key, torch.empty(1)):
            allowed += 1
            assert len(set(places(query)) - set(places(key))) == 8
    assert allowed > 50


def test_a_step_that_is_not_covered_hands_containers_to_the_override_that_asked_for_them():
    def replacement(_, *args, **kwargs):
        raise AssertionError

    replacement.container_function = lambda q, k, v, heads: q.take()
    query = torch.ones(1)
    with Evaluation(None, replacement).as_current():
        assert make_override(Evaluation()).container_function(*map(Container, [query] * 3), HEADS) is query


class Graph:
    """Stands in for comfy-aimdo's, which needs a GPU. Its pauses do not nest."""

    def __init__(self):
        self.paused = False

    def push(self, name=None):
        pass

    def pop(self):
        pass

    def pause(self, sync=False):
        self.paused = True

    def resume(self, sync=False):
        self.paused = False


@pytest.mark.parametrize("model_pauses", [False, True])
def test_backends_and_a_second_pass_stay_out_of_a_recorded_allocation_graph(model_pauses, monkeypatch):
    """H3 opens its graph before the DIFFUSION_MODEL wrappers, and Qwen-Image 2.1 pauses it around its prefix."""

    def recorded_forward(*args, **kwargs):
        graphs.append(Graph())
        if model_pauses:
            graphs[-1].pause()
        out = forward(*args, **kwargs)
        assert graphs[-1].paused is model_pauses
        graphs[-1].pop()
        return out

    def kitchen_like(*args):
        if not model_pauses:
            graphs[-1].pause()
            graphs[-1].resume()
        paused.append(graphs[-1].paused)
        return healthy(*args)

    built, expected, graphs, paused = tiny("wan"), unpatched("wan"), [], []
    network, healthy = built.model.model.diffusion_model, BACKENDS["sdpa_math"].run
    forward = network.forward
    monkeypatch.setitem(sys.modules, "comfy_aimdo.malloc_graph", types.SimpleNamespace(MallocGraph=Graph))
    monkeypatch.setitem(vars(network), "forward", recorded_forward)
    monkeypatch.setattr(BACKENDS["sdpa_math"], "run", kitchen_like)
    model = misbehaving(built.model, "sdpa", "nan", from_step=1)
    sampled = Selected(model, "sdpa", cross_backend="sdpa_math").sample(built)
    assert relative_error(sampled.latent, expected) < CLOSE
    assert paused
    assert all(paused)
    assert model_pauses or len(graphs) == 3  # The second step was repeated, in a graph of its own.


def test_a_cached_prefix_is_not_cross_attention_and_is_dropped_before_a_second_pass(monkeypatch):
    """Wan's second call has other keys than queries, as Qwen-Image 2.1's main attention has."""
    built, events = tiny("wan"), []
    cache = {"prefix_cache_enabled": True, "reset_prefix_cache": events.append}
    for name, value in cache.items():
        monkeypatch.setitem(vars(built.model.model.diffusion_model), name, value)
    assert Selected(built.model, "sdpa", cross_backend="sdpa_math").sample(built).calls == {"sdpa": 4}
    assert events == []
    model = misbehaving(built.model, "sdpa", "nan", from_step=1)
    model.add_wrapper(
        WrappersMP.APPLY_MODEL, lambda run, *args, **kwargs: (events.append("step"), run(*args, **kwargs))[1]
    )
    Selected(model, "sdpa").sample(built)
    assert events == ["step", "step", True]
